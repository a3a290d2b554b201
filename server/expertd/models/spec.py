"""A model's sizes and constants, read from its configuration alone."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expertd.models.families import family_of
from expertd.models.families.family import Family, Scales, Sublayer
from expertd.models.mixers.attention import Attention
from expertd.models.mixers.recurrent import Recurrence
from expertd.models.rope import context_of, may_be_scaled
from expertd.models.state import BatchKey, StateSizes
from expertd.models.sublayers.body import BodySpec
from expertd.models.sublayers.feed_forward import Moe
from expertd.models.sublayers.residual import HyperConnection, ResidualSpec
from expertd.runtime.errors import ExpertdError
from expertd.runtime.imports import torch_hidden
from expertd.weights.checkpoint import read_json
from expertd.weights.quantization import Quantization, quantization_of
from expertd_kernels import PLAIN, ExpertShape, Format

_POSITIVE = """
    hidden_size intermediate_size moe_intermediate_size vocab_size head_dim num_hidden_layers
    num_attention_heads num_key_value_heads max_position_embeddings logits_scaling rope_theta factor
    partial_rotary_factor decoder_sparse_step n_group topk_group swiglu_limit clip_qkv
    kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim final_logit_softcapping
    hc_lowrank ple_conv_kernel_size moe_latent_size
""".split()  # noqa: SIM905
# Some tools that save a fine-tune repeat the text model's prefix.
_OTHER_ROOTS = tuple("model." + "language_model." * count for count in range(4))


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    format: Format  # as the config declares it; the tensors have the last word
    vocab_size: int
    hidden_size: int
    context: int
    sublayers: tuple[tuple[int, Sublayer], ...]  # each with the number of its layer
    final: ResidualSpec
    norm_eps: float
    norm_offset: float
    scales: Scales
    tied_head: bool
    roots: tuple[str, ...]  # what its tensors' names may start with, the usual one first
    quantization: Quantization | None
    end_tokens: frozenset[int]

    @property
    def bodies(self) -> list[BodySpec]:
        return [sublayer.body for _, sublayer in self.sublayers]

    @property
    def experts(self) -> list[ExpertShape]:
        return [body.shape for body in self.bodies if isinstance(body, Moe)]

    @property
    def streams(self) -> int:
        return self.final.streams if isinstance(self.final, HyperConnection) else 1

    @property
    def batch_keys(self) -> list[BatchKey]:
        return list(dict.fromkeys(key for body in self.bodies for key in body.batch_keys))

    def state_sizes(self, format: Format) -> StateSizes:
        return sum((body.state_sizes(format) for body in self.bodies), StateSizes())


def read_spec(folder: Path) -> ModelSpec:
    family, content = family_of(folder), read_json(folder / "config.json")
    return spec_of(family, content, "config.json", quantization_of(folder), end_tokens(folder))


def spec_of(
    family: Family,
    content: dict[str, Any],
    origin: str,
    quantization: Quantization | None = None,
    more_end_tokens: frozenset[int] = frozenset(),
) -> ModelSpec:
    """`content` is that of a config.json, and `origin` is what errors call it."""
    whole = _parse_config(content | {"model_type": family.config_type or content["model_type"]}, origin)
    config = whole.get_text_config()
    _check_sizes(config, origin)
    try:
        sublayers, scales = _sublayers(family, config, origin), family.scales(config)
    except (TypeError, LookupError) as error:
        raise ExpertdError(
            f"{origin} is not valid: a setting is null, missing or too short ({error!r})"
        ) from error
    spec = ModelSpec(
        family=family,
        format=_format(config.dtype or whole.dtype, quantised=quantization is not None),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context=context_of(config),
        sublayers=sublayers,
        final=family.final(config),
        norm_eps=getattr(config, family.norm_eps),
        norm_offset=family.norm_offset,
        scales=scales,
        tied_head=whole.tie_word_embeddings,
        roots=(family.root if whole is config else family.multimodal_root, *_OTHER_ROOTS),
        quantization=quantization,
        end_tokens=frozenset(id for id in more_end_tokens if id < config.vocab_size)
        | _token_set(config.eos_token_id, content.get("eos_token_id")),
    )
    if not any(shape.experts for shape in spec.experts):
        raise ExpertdError(f"{origin} makes every layer dense; expertd serves only models with experts")
    return spec


def _sublayers(family: Family, config: Any, origin: str) -> tuple[tuple[int, Sublayer], ...]:
    layers = range(config.num_hidden_layers)
    sublayers = tuple((number, sublayer) for number in layers for sublayer in family.layer(config, number))
    for _, sublayer in sublayers:
        _check_body(sublayer.body, origin)
    return sublayers


def _format(dtype: object, *, quantised: bool) -> Format:
    declared = str(dtype).removeprefix("torch.")
    usual = Format.BFLOAT16 if quantised else Format.FLOAT32
    return next((format for format in PLAIN if format == declared), usual)


def _check_sizes(config: Any, origin: str) -> None:
    for part in config.per_layer_config if config.is_heterogeneous else [config]:
        for name in _POSITIVE:
            value = (getattr(part, "rope_parameters", None) or {}).get(name, getattr(part, name, None))
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise ExpertdError(f"{name} in {origin} must be a positive number, not {value!r}")


def _check_body(body: BodySpec, origin: str) -> None:
    match body:
        case Attention(kv=kv) if kv.window is not None and kv.window < 1:
            raise ExpertdError(f"sliding_window in {origin} must be a positive number, not {kv.window}")
        case Recurrence(shape=scan, taps=taps) if min(*scan[:4], taps) < 1 or scan.heads % scan.key_heads:
            raise ExpertdError(
                f"the recurrent layers in {origin} need positive sizes, and groups that divide their heads"
            )
        case Moe(shape=shape) if not shape.intermediate_size:
            raise ExpertdError(f"{origin} gives its experts no size")
        case Moe(shape=shape, scoring=scoring, top_k=top_k) if shape.experts:
            size, rest = divmod(shape.experts, scoring.groups)
            if (
                rest
                or scoring.top_groups > scoring.groups
                or (size < 2 and scoring.top_groups < scoring.groups)
            ):
                raise ExpertdError(
                    f"n_group and topk_group in {origin} do not fit its {shape.experts} experts"
                )
            if not 1 <= (top_k or 0) <= size * scoring.top_groups:
                raise ExpertdError(
                    f"num_experts_per_tok in {origin} must be from 1 to {size * scoring.top_groups}"
                )


def _parse_config(content: dict[str, Any], origin: str) -> Any:
    """transformers supplies each family's defaults, and reads the spellings of its older versions."""
    with contextlib.nullcontext() if may_be_scaled(content) else torch_hidden():
        from transformers import AutoConfig
    try:
        return AutoConfig.for_model(**_with_infinities(content))
    except Exception as error:  # its validators raise several unrelated types
        raise ExpertdError(f"{origin} is not valid: {' '.join(str(error).split())}") from error


def _with_infinities(value: Any) -> Any:
    """transformers saves a float that JSON lacks as `{"__float__": "Infinity"}`."""
    if isinstance(value, list):
        return list(map(_with_infinities, value))
    if not isinstance(value, dict):
        return value
    return (
        float(value["__float__"])
        if "__float__" in value
        else {k: _with_infinities(v) for k, v in value.items()}
    )


def end_tokens(folder: Path, *configured: Any) -> frozenset[int]:
    """Joins the other files' end tokens to the config's own, each an id, a list of ids, or None."""
    generation = _read_if_present(folder / "generation_config.json")
    return _token_set(*configured, generation.get("eos_token_id"), _tokenizer_end(folder))


def _tokenizer_end(folder: Path) -> int | None:
    """A fine-tune often changes the tokenizer's end token, and neither config."""
    config = _read_if_present(folder / "tokenizer_config.json")
    end = config.get("eos_token")
    if not (text := end.get("content") if isinstance(end, dict) else end):
        return None
    added = [token | {"id": id} for id, token in (config.get("added_tokens_decoder") or {}).items()]
    added = added or _read_if_present(folder / "tokenizer.json").get("added_tokens", [])
    return next((int(token["id"]) for token in added if token.get("content") == text), None)


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _token_set(*declared: Any) -> frozenset[int]:
    lists = [ids if isinstance(ids, list) else [ids] for ids in declared if ids is not None]
    return frozenset(token for ids in lists for token in ids)
