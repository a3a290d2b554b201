"""Finds a GGUF file's tensors by the names that transformers gives them."""

import math
import re

import gguf

from expertd.models.gguf.architectures import Architecture
from expertd.models.gguf.hyperparameters import Hyperparameters
from expertd.runtime.errors import ExpertdError
from expertd.weights.gguf.header import TYPES, GgufHeader
from expertd.weights.regions import Region, StoredMatrix
from expertd_kernels import PLAIN, Format

ROPE_FACTORS = "rope_freqs.weight"
# The converter can join these into one tensor, with their rows in this order.
_FUSED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", -1),
}
_IN_LAYER = re.compile(r"\w+\.layers\.(\d+)\.(.+)")
_ONE_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(\w+)_proj\.weight")
_STREAM_PARTS = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
# Names that the converter gives by its own code, or that the gguf package does not know yet.
_RENAMED_IN_LAYER = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{f"mlp.experts.{role}_proj": f"ffn_{role}_exps" for role in ("gate", "up", "down")},
    **{f"{module}.dt_bias": "ssm_dt.bias" for module in ("linear_attn", "mamba", "mixer")},
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    **{f"self_attn.indexer.{role}_proj": f"indexer.{role}_proj" for role in "qk"},
    **{f"self_attn.indexer.{role}_layernorm": f"indexer.{role}_norm" for role in "qk"},
    **{f"ple.{role}_proj": f"ple_{role}" for role in ("key", "value")},
    **{f"ple.{role}": f"ple_{role}" for role in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{
        f"{module}_hyper_connection.{part}": f"hc_{sublayer}_{role}"
        for module, sublayer in (("attn", "attn"), ("mlp", "ffn"))
        for part, role in (_STREAM_PARTS | {"block_inject_weight": "inject"}).items()
    },
}
_RENAMED = {
    f"model.hyper_connection_mixer.{part}.weight": f"output_hc_{role}.weight"
    for part, role in _STREAM_PARTS.items()
}
# An MTP head is the block after the model's last.
_IN_MTP_LAYER = "mtp.layers.0."
_RENAMED_IN_MTP = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}
_TABLE = "per_layer_token_embd.weight"
_INTEGER_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    "ngram_heads_offsets": "ple.head_offsets",
}


class GgufIndex:
    def __init__(self, header: GgufHeader, name: str, layers: int, architecture: Architecture) -> None:
        self._tensors, self._name, self._keys = header.tensors, name, Hyperparameters(header, name)
        self._predicting_ahead = range(layers, self._keys.get("block_count"))
        known = {text: member for member, text in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(
            known[architecture.named_as or self._keys.architecture], layers + 1
        )
        self._used = {ROPE_FACTORS}

    def __contains__(self, name: str) -> bool:
        return self._find(name)[0] in self._tensors

    def is_quantized(self, name: str) -> bool:
        return name in self and self._format(self._find(name)[0]) not in PLAIN

    def region(self, name: str, *shape: int) -> Region:
        if self.is_quantized(name):
            raise ExpertdError(f"{self._name} has {self._find(name)[0]} quantised, and it must be plain")
        return self.matrix(name, *shape).values

    def matrix(self, name: str, *shape: int) -> StoredMatrix:
        stored, position = self._find(name)
        if not (entry := self._tensors.get(stored)):
            raise ExpertdError(f"{self._name} has no tensor {stored}")
        self._used.add(stored)
        format, whole = self._format(stored), list(shape)
        axis = len(shape) - (2 if stored.endswith(".weight") else 1)
        if position is not None and len(entry.shape) == len(shape):
            whole[axis] = max(entry.shape[axis], max(-position, 1) * shape[axis])
        if len(shape) == 1 and position is None and math.prod(entry.shape) == shape[0]:
            pass  # Mamba 2's norm has a row for each group.
        elif [n for n in entry.shape if n != 1] != [n for n in whole if n != 1]:  # some writers drop a 1
            raise ExpertdError(
                f"{stored} in {self._name} has shape {list(entry.shape)}, but its metadata implies {whole}"
            )
        region = Region(entry.file, entry.offset, (*whole[:-1], format.row_items(whole[-1])), format)
        if position is not None:
            region = region.narrowed(axis, position * shape[axis] % whole[axis], shape[axis])
        return StoredMatrix(region)

    def table(self, module: str, columns: int) -> list[StoredMatrix]:
        return [self.matrix(_TABLE, self._keys.rows(_TABLE), columns)]

    def integers(self, name: str, count: int) -> list[int]:
        return self._keys.integers(_INTEGER_KEYS[name.rpartition(".")[2]], count)

    def check_all_used(self) -> None:
        """A tensor that is left over belongs to a variant, whose answers would be wrong without it."""
        for name in self._tensors:
            block = re.match(r"blk\.(\d+)\.", name)
            predicts_ahead = block and int(block[1]) in self._predicting_ahead
            repeated = re.sub(r"attn_[kv]_b\.", "attn_kv_b.", name) in self._used
            if not (name in self._used or predicts_ahead or repeated):
                raise ExpertdError(f"cannot serve {self._name}: its family has no use for its tensor {name}")

    def _format(self, stored: str) -> Format:
        if (dtype := self._tensors[stored].dtype) not in TYPES:
            raise ExpertdError(
                f"{self._name} has {stored} in {dtype}, which cannot be served; use another quant"
            )
        return TYPES[dtype]

    def _find(self, name: str) -> tuple[str, int | None]:
        """Its name in the file, and its position among the rows if it is part of that tensor."""
        stored = self._stored_name(name)
        *block, role, suffix = stored.split(".")
        if stored not in self._tensors and role in _FUSED:
            joined, position = _FUSED[role]
            if (fused := ".".join([*block, joined, suffix])) in self._tensors:
                return fused, position
        return stored, None

    def _stored_name(self, name: str) -> str:
        ahead = self._predicting_ahead.start
        if renamed := _RENAMED_IN_MTP.get(name):
            return f"blk.{ahead}.{renamed}"
        if name.startswith(_IN_MTP_LAYER):
            name = f"model.layers.{ahead}.{name.removeprefix(_IN_MTP_LAYER)}"
        if in_layer := _IN_LAYER.fullmatch(name):
            layer, rest = in_layer.groups()
            if one := _ONE_EXPERT.fullmatch(rest):
                return f"blk.{layer}.ffn_{one[2]}.{one[1]}.weight"
            for suffix in ("", ".weight", ".bias"):
                if renamed := _RENAMED_IN_LAYER.get(rest.removesuffix(suffix)):
                    return f"blk.{layer}.{renamed}{suffix}"
        return _RENAMED.get(name) or self._names.get_name(name, (".weight", ".bias")) or name
