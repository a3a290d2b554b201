"""Finds a GGUF file's tensors by the names that transformers gives them."""

import re
from dataclasses import replace

import gguf

from expertd.models.families import PER_EXPERT, Family, Separate
from expertd.models.gguf.architectures import Hyperparameters
from expertd.runtime.errors import ExpertdError
from expertd.weights.gguf.header import TYPES, GgufHeader
from expertd.weights.regions import Region, StoredMatrix
from expertd_kernels import PLAIN

ROPE_FACTORS = "rope_freqs.weight"
# The converter can join these into one tensor, with their rows in this order.
_FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", -1),
}
_ONE_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+)_proj\.weight")


def as_converted(family: Family, *, rope_interleave: bool) -> Family:
    """Experts are stacked by role. The first files of Mixtral had a tensor for each."""
    stacks = Separate(*(f"mlp.experts.{role}_proj.weight" for role in Separate._fields))
    return replace(
        family,
        gates=("mlp.gate",),
        experts=(stacks, PER_EXPERT),
        attention=lambda config: family.attention(config)._replace(rope_interleave=rope_interleave),
    )


class GgufIndex:
    def __init__(self, header: GgufHeader, name: str, layers: int) -> None:
        self._tensors, self._name = header.tensors, name
        self._predicting_ahead = range(layers, Hyperparameters(header, name).get("block_count"))
        known = {text: architecture for architecture, text in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(known[header.metadata["general.architecture"]], layers)
        self._used = {ROPE_FACTORS}

    def __contains__(self, name: str) -> bool:
        return self._find(name)[0] in self._tensors

    def is_quantized(self, name: str) -> bool:
        return name in self and TYPES[self._tensors[self._find(name)[0]].dtype] not in PLAIN

    def region(self, name: str, *shape: int) -> Region:
        if self.is_quantized(name):
            raise ExpertdError(f"{self._name} has {self._find(name)[0]} quantised, and it must be plain")
        return self.matrix(name, *shape).values

    def matrix(self, name: str, *shape: int) -> StoredMatrix:
        stored, position = self._find(name)
        if not (entry := self._tensors.get(stored)):
            raise ExpertdError(f"{self._name} has no tensor {stored}")
        self._used.add(stored)
        format, whole = TYPES[entry.dtype], list(shape)
        axis = len(shape) - (2 if stored.endswith(".weight") else 1)
        if position is not None and len(entry.shape) == len(shape):
            whole[axis] = max(entry.shape[axis], max(-position, 1) * shape[axis])
        if [n for n in entry.shape if n != 1] != [n for n in whole if n != 1]:  # some writers drop a 1
            raise ExpertdError(
                f"{stored} in {self._name} has shape {list(entry.shape)}, but its metadata implies {whole}"
            )
        region = Region(entry.file, entry.offset, (*whole[:-1], format.row_items(whole[-1])), format)
        if position is not None:
            region = region.narrowed(axis, position * shape[axis] % whole[axis], shape[axis])
        return StoredMatrix(region)

    def check_all_used(self) -> None:
        """A tensor that is left over belongs to a variant, whose answers would be wrong without it."""
        for name in self._tensors:
            block = re.match(r"blk\.(\d+)\.", name)
            predicts_ahead = block and int(block[1]) in self._predicting_ahead
            repeated = re.sub(r"attn_[kv]_b\.", "attn_kv_b.", name) in self._used
            if not (name in self._used or predicts_ahead or repeated):
                raise ExpertdError(f"cannot serve {self._name}: its family has no use for its tensor {name}")

    def _find(self, name: str) -> tuple[str, int | None]:
        """Its name in the file, and its position among the rows if it is part of that tensor."""
        if one := _ONE_EXPERT.fullmatch(name):
            return f"blk.{one[1]}.ffn_{one[3]}.{one[2]}.weight", None
        spelt = name.replace("correction_bias", "correction.bias").replace(".sinks", ".sinks.weight")
        stored = self._names.get_name(spelt, (".weight", ".bias")) or name
        *block, role, suffix = stored.split(".")
        if stored not in self._tensors and role in _FUSED:
            joined, position = _FUSED[role]
            if (fused := ".".join([*block, joined, suffix])) in self._tensors:
                return fused, position
        return stored, None
