"""Finds out what one of transformers' experts modules computes, by trying it."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from expertd.models.hf import transformers_private
from expertd.runtime.errors import ExpertdError
from expertd_kernels import Activation, AnyClamp, Clamp, Softcap, SwigluClamp
from expertd_kernels.reference import ACTIVATIONS, apply_gate

_SCREENED_COLUMNS = 8  # rule out most candidates cheaply


class ExpertFunction(NamedTuple):
    activation: Activation
    interleaved: bool = False  # whether gate and up rows alternate; otherwise the gate's come first
    clamp: AnyClamp | None = None


def identify_function(
    module: Any, intermediate_size: int, likely: Iterable[ExpertFunction] = ()
) -> ExpertFunction:
    """Raises if it is nothing that workers compute. The `likely` ones are tried first."""
    columns = 2 * intermediate_size if module.has_gate else intermediate_size
    noise = torch.randn(64, columns, generator=torch.Generator().manual_seed(0))
    x = noise * torch.logspace(-1, 4, len(noise))[:, None]  # large enough to meet any clamp

    def computed(function: ExpertFunction, some: slice) -> Tensor:
        if not module.has_gate:
            return ACTIVATIONS[function.activation](x[:, some])
        gate, up = (x[:, ::2], x[:, 1::2]) if function.interleaved else x.chunk(2, dim=-1)
        return apply_gate(gate[:, some], up[:, some], function.activation, function.clamp)

    with contextlib.suppress(RuntimeError, NotImplementedError):  # one with weights cannot run without them
        wanted = (
            transformers_private.apply_gate(module, x.clone())
            if module.has_gate
            else module.act_fn(x.clone())
        )
        for function in itertools.chain(likely, _candidates(module)):
            if all(
                torch.allclose(computed(function, some), wanted[:, some], rtol=1e-5, atol=2e-5)
                for some in (slice(_SCREENED_COLUMNS), slice(None))
            ):
                return function
    raise ExpertdError("its experts have a learned activation, or another that workers lack")


def _candidates(module: Any) -> Iterator[ExpertFunction]:
    """Families name a gate's bounds as they like, so each number that the module holds is tried as each."""
    held = (value for part in module.modules() for value in vars(part).values())
    numbers = sorted({float(value) for value in held if type(value) in (int, float) and value > 0})
    pairs = list(itertools.product(numbers, repeat=2))
    gates: list[tuple[Activation, AnyClamp | None]] = [(activation, None) for activation in ACTIVATIONS]
    if module.has_gate:
        gates += [(activation, SwigluClamp(limit)) for activation in ACTIVATIONS for limit in numbers]
        gates += [(Activation.SILU, kind(*pair)) for kind in (Clamp, Softcap) for pair in pairs]
    for (activation, clamp), interleaved in itertools.product(gates, (False, True)):
        yield ExpertFunction(activation, interleaved, clamp)
