"""Finds the field that is wrong in a model's config, before anything is built from it."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from expertd.runtime.errors import ExpertdError
from expertd.weights.field_checks import bad_value, shown

_Json = dict[str, Any]
_Place = tuple[str, ...]

# transformers and the families make an object or a row for each of these. No published model is near a limit.
MAX_LAYERS, MAX_EXPERTS = 1 << 10, 1 << 18  # the second is for all layers together
_LIMITS = {
    re.compile(r"(num|n|encoder|decoder)_(\w+_)?(layers?|blocks)|depth"): MAX_LAYERS,
    re.compile(r"\w+_(heads|experts|per_ngram)|ngram_size|hc_count"): 1 << 14,
    re.compile(r"\w*(hidden|intermediate|latent|state|kernel)_size|num_labels"): 1 << 18,
    re.compile(r"\w+_(dim|rank|kernel|d_state|d_head|d_conv)"): 1 << 18,
    re.compile(r"vocab_size"): 1 << 23,
}
_MAX_DEPTH = 16
_SEARCH_SECONDS = 10


class _Range(NamedTuple):
    wanted: str
    types: tuple[type, ...]
    lowest: float
    highest: float = 1e30  # float32 holds it

    def has(self, value: Any) -> bool:
        return type(value) in self.types and self.lowest <= value <= self.highest

    def or_null(self) -> "_Range":
        return self._replace(types=(*self.types, type(None)))


_COUNT = _Range("a positive whole number", (int,), 1, 2**31 - 1)
_WHOLE = _COUNT._replace(wanted="a whole number from 0", lowest=0)
_POSITIVE = _Range("a positive number", (int, float), 1e-30)
_REAL = _Range("a finite number", (int, float), -1e30)
_NAMES = {
    _COUNT: """
        vocab_size hidden_size intermediate_size moe_intermediate_size num_hidden_layers num_attention_heads
        max_position_embeddings num_experts_per_tok top_k_experts decoder_sparse_step
        kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim
        mamba_n_heads mamba_n_groups mamba_d_state mamba_d_head mamba_d_conv
        mamba_num_heads mamba_head_dim n_groups ssm_state_size conv_kernel
        linear_num_value_heads linear_num_key_heads linear_key_head_dim linear_value_head_dim
        linear_conv_kernel_dim indexer_n_heads indexer_head_dim indexer_budget
        hc_count hc_lowrank ngram_size heads_per_ngram ple_embed_dim ple_conv_kernel_size
    """,
    _COUNT.or_null(): "head_dim num_key_value_heads q_lora_rank n_group topk_group moe_latent_size",
    _WHOLE: "num_local_experts num_experts n_routed_experts n_shared_experts",
    _WHOLE.or_null(): """
        first_k_dense_replace sliding_window shared_intermediate_size shared_expert_intermediate_size
        moe_shared_expert_intermediate_size indexer_compress_ratio
    """,
    _POSITIVE: "logits_scaling rope_theta swiglu_limit low_freq_factor high_freq_factor",
    _POSITIVE._replace(highest=2**31): "original_max_position_embeddings",
    _POSITIVE._replace(wanted="a positive number up to 1", highest=1).or_null(): "partial_rotary_factor",
    _POSITIVE._replace(highest=2**20).or_null(): "factor",
    _POSITIVE.or_null(): "clip_qkv final_logit_softcapping",
    _REAL: "embedding_multiplier residual_multiplier routed_scaling_factor swiglu_alpha",
    _REAL._replace(wanted="a number from 0", lowest=0): "rms_norm_eps layer_norm_epsilon",
    _REAL.or_null(): "attention_multiplier attention_factor beta_fast beta_slow mscale mscale_all_dim",
}
_RANGES = {name: range for range, names in _NAMES.items() for name in names.split()}


def check_value(name: str, value: Any, origin: str) -> None:
    if not _is_in_range(name, value):
        range = _RANGES[name]
        too_large = type(value) in range.types and value > range.highest
        raise bad_value(name, origin, f"at most {range.highest}" if too_large else range.wanted, value)


class CheckedConfig:
    """A transformers config that checks each field as it is read. One that is not used may be anything."""

    def __init__(self, config: Any, origin: str) -> None:
        self._config, self._origin = config, origin

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._config, name)
        if name == "per_layer_config":
            return CheckedConfig(value, self._origin)
        for place, one in _fields({name: value}):
            check_value(place[-1], one, self._origin)
        return value

    def __getitem__(self, layer: int) -> "CheckedConfig":
        return CheckedConfig(self._config[layer], self._origin)


def check_limits(content: _Json, origin: str) -> None:
    for place, value in _fields(content):
        if len(place) > _MAX_DEPTH:
            raise ExpertdError(f"{place[0]} in {origin} is nested too deeply")
        for names, limit in _LIMITS.items():
            if isinstance(value, int | float) and value > limit and names.fullmatch(place[-1]):
                raise bad_value(".".join(place), origin, f"at most {limit}", value)


def check_expert_count(count: int, origin: str) -> None:
    if count > MAX_EXPERTS:
        raise ExpertdError(f"num_hidden_layers and the experts of each in {origin} make {count:,} experts")


def naming_a_field(reason: str, content: _Json, attempt: Callable[[_Json], object] | None = None) -> str:
    """Adds the likely cause to a reason that names none: a field that is out of range, or else one without
    which the failed `attempt` succeeds.
    """
    fields = [(place, value) for place, value in _fields(content) if place[-1] != "model_type"]
    if set(re.findall(r"\w+", reason)) & {place[-1] for place, _ in fields if "_" in place[-1]}:
        return reason
    deadline = time.process_time() + _SEARCH_SECONDS

    def is_cause(place: _Place) -> bool:
        with contextlib.suppress(Exception):
            if attempt and time.process_time() < deadline:
                attempt(_without(content, place))
                return True
        return False

    causes = [field for field in fields if not _is_in_range(field[0][-1], field[1])]
    fields.sort(key=lambda field: field not in causes)
    cause = next((field for field in fields if is_cause(field[0])), causes[0] if causes else None)
    return f"{reason}; check {'.'.join(cause[0])}, which is {shown(cause[1])}" if cause else reason


def _is_in_range(name: str, value: Any) -> bool:
    if not (range := _RANGES.get(name)):
        return True
    return type(None) in range.types if value is None else range.has(value)


def _fields(content: dict[Any, Any], within: _Place = ()) -> Iterator[tuple[_Place, Any]]:
    """An object follows its own fields."""
    for key, value in content.items():
        if isinstance(value, dict) and len(within) < _MAX_DEPTH:
            yield from _fields(value, (*within, str(key)))
        yield (*within, str(key)), value


def _without(content: _Json, place: _Place) -> _Json:
    first, *rest = place
    others = {key: value for key, value in content.items() if key != first}
    return others | {first: _without(content[first], tuple(rest))} if rest else others
