"""Loads all but the experts into transformers' model."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import convert_and_load_state_dict_in_model, set_param_for_module
from transformers.modeling_utils import LoadStateDictConfig

from expertd.models.dense import DenseLoader
from expertd.models.hf import transformers_private
from expertd.models.hf.dense_layout import AS_STORED, DenseLayout
from expertd.models.hf.meta_model import MetaModel
from expertd.models.hf.stored_weight import StoredWeight
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.regions import StoredMatrix
from expertd_kernels import Kernels


@dataclass(frozen=True)
class _Decoded:
    """transformers reads it as it does a slice of a safetensors file."""

    checkpoint: Checkpoint
    stored: StoredMatrix

    def read(self, stored: StoredMatrix) -> Tensor:
        if len(stored.values.shape) > 2:
            return torch.stack([self.read(stored.item(n)) for n in range(stored.values.shape[0])])
        return torch.from_numpy(stored.bind(self.checkpoint.read, self.checkpoint.read).widened())

    def __getitem__(self, index: Any) -> Tensor:
        return self.read(self.stored)[index]


def load_dense(meta: MetaModel, checkpoint: Checkpoint, layout: DenseLayout, kernels: Kernels) -> None:
    for block in meta.blocks:
        for name in block.tensors:  # no longer a parameter, so nothing loads or allocates it
            placeholder = getattr(block.module, name).data
            delattr(block.module, name)
            setattr(block.module, name, placeholder)
    _load_floats(meta, checkpoint, layout, kernels.device)
    loader, weights = DenseLoader(checkpoint, kernels, AS_STORED), {}
    for name, projection in layout.held.items():
        weights[name] = StoredWeight(loader.matrix(projection), torch.Size(projection.shape), kernels)
    weights |= {name: weights[source] for name, source in layout.tied.items() if source in weights}
    for name, weight in weights.items():
        weight.replace(meta.model, name)


def _load_floats(meta: MetaModel, checkpoint: Checkpoint, layout: DenseLayout, device: str) -> None:
    """The second half of `from_pretrained`, which offers no way to leave parameters out."""
    model, plain = meta.model, set(layout.plain)
    settings = LoadStateDictConfig(
        device_map={"": torch.device(device)}, dtype=torch.float32, weight_mapping=meta.transforms()
    )
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(s.path, "pt", backend="pread")) for s in checkpoint.shards]
        stored = {name: file.get_slice(name) for file in files for name in plain.intersection(file.keys())}
        stored |= {name: _Decoded(checkpoint, matrix) for name, matrix in layout.decoded.items()}
        report, _ = convert_and_load_state_dict_in_model(model, stored, settings)
    for name, projection in layout.held.items():  # it counts as loaded, and takes no memory
        set_param_for_module(
            model, name, torch.zeros((), device=device).expand(projection.shape), report, None
        )
    for name, found, expected in sorted(report.mismatched_keys):
        raise ExpertdError(f"{name} has shape {list(found)}, but config.json implies {list(expected)}")
    for name in sorted(report.conversion_errors):
        raise ExpertdError(f"the tensors for {name} do not fit config.json")
    for name in transformers_private.finalize_loading(model, settings, report):
        raise ExpertdError(f"the checkpoint in {checkpoint.path} has no tensor for {name}")
