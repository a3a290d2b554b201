"""Finds out what one of transformers' experts modules computes, by trying it."""

import contextlib
from typing import Any, NamedTuple

import torch

from expertd.models.hf import transformers_private
from expertd.runtime.errors import ExpertdError
from expertd_kernels import Activation
from expertd_kernels.reference import ACTIVATIONS


class ExpertFunction(NamedTuple):
    activation: Activation
    interleaved: bool = False  # whether gate and up rows alternate; otherwise the gate's come first


def identify_function(module: Any, intermediate_size: int) -> ExpertFunction:
    """Raises if it is nothing that workers compute."""
    columns = 2 * intermediate_size if module.has_gate else intermediate_size
    noise = torch.randn(64, columns, generator=torch.Generator().manual_seed(0))
    x = noise * torch.logspace(-1, 4, len(noise))[:, None]  # large enough to meet any clamp
    with contextlib.suppress(RuntimeError, NotImplementedError):  # one with weights cannot run without them
        wanted = (
            transformers_private.apply_gate(module, x.clone())
            if module.has_gate
            else module.act_fn(x.clone())
        )
        for activation, function in ACTIVATIONS.items():
            if module.has_gate:
                gate, up = x.chunk(2, dim=-1)
                layouts = {False: function(gate) * up, True: function(x[:, ::2]) * x[:, 1::2]}
            else:
                layouts = {False: function(x)}
            for interleaved, got in layouts.items():
                if torch.allclose(got, wanted, rtol=1e-5, atol=2e-5):
                    return ExpertFunction(activation, interleaved)
    raise ExpertdError("its experts have a clamped or learned activation, or another that workers lack")
