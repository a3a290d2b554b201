"""A model's sizes and constants, read from its configuration alone."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expertd.models.config_checks import CheckedConfig, check_expert_count, check_limits, naming_a_field
from expertd.models.families import family_of
from expertd.models.families.family import Family, MtpLayer, Scales, Sublayer
from expertd.models.mixers.attention import Attention
from expertd.models.mixers.recurrent import Recurrence
from expertd.models.rope import context_of, may_be_scaled
from expertd.models.state import BatchKey, StateSizes
from expertd.models.sublayers.body import BodySpec
from expertd.models.sublayers.feed_forward import Moe
from expertd.models.sublayers.residual import HyperConnection, ResidualSpec
from expertd.runtime.errors import ExpertdError, NotNative
from expertd.runtime.imports import torch_hidden
from expertd.weights.checkpoint import read_json
from expertd.weights.field_checks import bad_value, require_types
from expertd.weights.quantization import Quantization, quantization_of
from expertd_kernels import PLAIN, ExpertShape, Format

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
    mtp: MtpLayer | None  # what an MTP head would be made of
    declares_mtp: bool  # whether the config names one; the tensors have the last word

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

    def build(content: dict[str, Any]) -> ModelSpec:
        typed = content | {"model_type": family.config_type or content["model_type"]}
        whole = auto_config.for_model(**_with_infinities(typed))
        return _build(family, content, whole, origin, quantization, more_end_tokens)

    check_limits(content, origin)
    auto_config = _auto_config(content)
    try:
        return build(content)
    except NotNative:
        raise
    except Exception as error:  # transformers' validators raise several unrelated types
        reason = str(error) if isinstance(error, ExpertdError) else f"{origin} is not valid: {error}"
        raise ExpertdError(naming_a_field(reason, content, build)) from error


def _build(
    family: Family,
    content: dict[str, Any],
    whole: Any,
    origin: str,
    quantization: Quantization | None,
    more_end_tokens: frozenset[int],
) -> ModelSpec:
    text = whole.get_text_config()
    config = CheckedConfig(text, origin)
    sublayers = _sublayers(family, config, origin)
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
        scales=family.scales(config),
        tied_head=whole.tie_word_embeddings,
        roots=(family.root if whole is text else family.multimodal_root, *_OTHER_ROOTS),
        quantization=quantization,
        end_tokens=frozenset(id for id in more_end_tokens if id < config.vocab_size)
        | _token_set(origin, config.eos_token_id, content.get("eos_token_id")),
        mtp=family.mtp(config) if family.mtp else None,
        declares_mtp=bool(getattr(text, "mtp_num_hidden_layers", 0)),
    )
    if not any(shape.experts for shape in spec.experts):
        raise ExpertdError(f"{origin} makes every layer dense; expertd serves only models with experts")
    check_expert_count(sum(shape.experts for shape in spec.experts), origin)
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


def _check_body(body: BodySpec, origin: str) -> None:
    match body:
        case Attention(kv=kv) if kv.window is not None and kv.window < 1:
            raise ExpertdError(f"sliding_window in {origin} must be a positive number, not {kv.window}")
        case Attention(heads=heads, kv=kv) if heads % kv.kv_heads:
            raise ExpertdError(f"num_key_value_heads in {origin} must divide num_attention_heads")
        case Attention(kv=kv, rope=rope) if not 0 < 2 * rope.frequencies.size <= kv.head_dim:
            raise ExpertdError(
                f"the heads in {origin} have {kv.head_dim} dimensions, which RoPE cannot rotate"
            )
        case Recurrence(shape=scan) if scan.heads % scan.key_heads:
            raise ExpertdError(
                f"the recurrent layers in {origin} have {scan.heads} heads, "
                f"which their {scan.key_heads} groups or key heads do not divide"
            )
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


def _auto_config(content: dict[str, Any]) -> Any:
    """transformers supplies each family's defaults, and reads the spellings of its older versions."""
    with contextlib.nullcontext() if may_be_scaled(content) else torch_hidden():
        from transformers import AutoConfig
    return AutoConfig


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
    generation = _read_if_present(path := folder / "generation_config.json")
    declared = _token_set("config.json", *configured) | _token_set(path.name, generation.get("eos_token_id"))
    return declared | _token_set("tokenizer.json", _tokenizer_end(folder))


def _tokenizer_end(folder: Path) -> int | None:
    """A fine-tune often changes the tokenizer's end token, and neither config."""
    config = _read_if_present(folder / "tokenizer_config.json")
    end = config.get("eos_token")
    if not (text := end.get("content") if isinstance(end, dict) else end):
        return None
    require_types(config, {"added_tokens_decoder": {...: dict}}, "tokenizer_config.json")
    added = [token | {"id": id} for id, token in (config.get("added_tokens_decoder") or {}).items()]
    if not added:
        tokenizer = _read_if_present(folder / "tokenizer.json")
        require_types(tokenizer, {"added_tokens": [dict]}, "tokenizer.json")
        added = tokenizer.get("added_tokens") or []
    ids = (str(token.get("id")) for token in added if token.get("content") == text)
    return next((int(id) for id in ids if re.fullmatch("[0-9]{1,9}", id)), None)


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _token_set(origin: str, *declared: Any) -> frozenset[int]:
    """Some configs have -1 for none."""
    tokens = set[int]()
    for given in declared:
        ids = [id for id in (given if isinstance(given, list) else [given]) if id is not None]
        if not all(type(id) is int and id < 2**31 for id in ids):
            raise bad_value("eos_token_id", origin, "a token's id or a list of them", given)
        tokens.update(id for id in ids if id >= 0)
    return frozenset(tokens)
