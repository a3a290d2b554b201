"""Reads each tool's quantisation config. No weights are read, so a refusal comes before their download."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import read_json
from expertd.weights.field_checks import require_types
from expertd.weights.quantization.schemes import Block, Modules, Quantization, Rule, Scheme
from expertd_kernels import PLAIN, WHOLE, Format

Config = dict[str, Any]

_LAYERS = r"(.*\.)?layers\."
_LINEAR = Modules.matching(_LAYERS, r"(.*\.)?lm_head")
_IN_LAYERS = Modules.matching(_LAYERS)
_NVFP4 = Scheme(Format.NVFP4, (1, 16), Format.FLOAT8)
_MXFP4 = Scheme(Format.MXFP4, (1, 32), Format.POWER)
_CLASSES = {"Linear": _LINEAR, "Embedding": Modules.named(["embed_tokens"])}
_COMPRESSED_FORMATS = {
    "mixed-precision",
    *(f"{kind}-quantized" for kind in ("naive", "int", "float", "pack", "nvfp4-pack", "mxfp4-pack")),
}
_NAMES = [str]
_SCHEMA: dict[Any, Any] = {
    **dict.fromkeys(("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore"), _NAMES),
    **dict.fromkeys(("fmt", "quant_algo", "format", "checkpoint_format"), str),
    **dict.fromkeys(("sparsity_config", "meta"), dict),
    "modules_in_block_to_quantize": [_NAMES],
    "quantized_layers": {...: {"quant_algo": str}},
    "config_groups": {...: {"format": str, "targets": _NAMES, "weights": dict}},
}


class _Unsupported(Exception):
    """Its message names the variant."""


def declared_quantization(folder: Path) -> Config | None:
    """What the checkpoint says of its quantisation, in config.json or beside it, with a `quant_method`."""
    config = read_json(folder / "config.json")
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        return {"quant_method": "MLX"}

    def beside(name: str) -> Config:
        return read_json(folder / name) if (folder / name).exists() else {}

    places = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    keys = "quantization_config", "compression_config", "quantization"
    given: Any = next((part[key] for part in places for key in keys if part.get(key)), {})
    if not isinstance(given, dict):
        return {"quant_method": given}
    if given.get("quant_method") in ("awq_marlin", "gptq_marlin"):  # vLLM's kernels for the same files
        given["quant_method"] = given["quant_method"].removesuffix("_marlin")
    method = given.get("quant_method")
    # A model that ModelOpt quantised from FP8 may keep the config.json that it had.
    if method in (None, "fp8") or str(method).startswith("modelopt"):
        for details in (beside("hf_quant_config.json").get("quantization"), given):
            if isinstance(details, dict) and details.get("quant_algo"):
                return details | {"quant_method": "modelopt"}
        if method == "modelopt":  # only its KV cache is quantised
            return None
    for tool, name in (("gptq", "quantize_config.json"), ("awq", "quant_config.json")):
        if method in (None, tool) and (own := beside(name)).keys() & {"bits", "w_bit"}:
            return {"quant_method": tool} | own | given
    return {"quant_method": None} | given if given else None


def quantization_of(folder: Path) -> Quantization | None:
    """Raises for a variant that cannot be served."""
    if not (given := declared_quantization(folder)):
        return None
    method = str(given["quant_method"] or "an unnamed method")
    config = read_json(folder / "config.json")
    is_gpt_oss = config.get("model_type") == "gpt_oss"
    if method not in _METHODS:
        raise ExpertdError(
            f"cannot serve a checkpoint quantised by {method}; "
            "use one in GGUF, NVFP4, FP8, W4A16, W8A16, AWQ or GPTQ, or the unquantised one"
        )
    origin = f"the {method} quantisation config in {folder}"
    require_types(given, _SCHEMA | ({"version": str} if method == "awq" else {}), origin)
    require_types(config, {"text_config": dict}, "config.json")
    try:
        rules = tuple(_METHODS[method](given))
        if method == "fp8" and (config | (config.get("text_config") or {})).get("expert_dtype") == "fp4":
            rules = (_left_plain(given), *_mxfp4(given), *rules)
        if method == "mxfp4" and not is_gpt_oss:
            raise _Unsupported("a model other than gpt-oss")
        if is_gpt_oss and not _keeps_interleaved_experts(method, rules):
            raise _Unsupported("gpt-oss's experts")
    except _Unsupported as variant:
        raise ExpertdError(
            f"cannot serve a checkpoint quantised by {method} with {variant}; use another quantisation of it"
        ) from None
    except re.error as error:
        raise ExpertdError(f"{origin} is not valid: {error} of {error.pattern!r}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ExpertdError(f"{origin} is not valid: {reason}") from error
    layout = _gptq_format(given) if method == "gptq" else method
    quantization = Quantization(layout, rules, transposed_stacks=is_gpt_oss and method == "modelopt")
    return quantization if quantization.schemes else None


def _keeps_interleaved_experts(method: str, rules: tuple[Rule, ...]) -> bool:
    """Other tools rebuild gpt-oss's experts as modules of their own."""
    if method == "modelopt":
        return all(scheme.format in (Format.NVFP4, Format.FLOAT8) for _, scheme in rules if scheme)
    return method in ("mxfp4", "fp8")


def _stated(given: Config, key: str) -> Any:
    if given.get(key) is None:
        raise KeyError(key)
    return given[key]


def _group(size: int | None) -> Block:
    if size in (None, -1):
        return 1, WHOLE
    if not isinstance(size, int) or not 0 < size <= WHOLE or size % 32:
        raise _Unsupported(f"groups of {size!r}, which 32 does not divide")
    return 1, size


def _block(sides: list[int], multiple: int = 16) -> Block:
    match sides:
        case [int(rows), int(columns)] if (
            min(rows, columns) > 0 and max(rows, columns) <= WHOLE and columns % multiple == 0
        ):
            return rows, columns
    raise _Unsupported(f"blocks of {sides!r}, whose columns {multiple} does not divide")


def _integers(bits: int) -> Format:
    if bits not in (4, 8):
        raise _Unsupported(f"{bits!r}-bit weights")
    return Format.UINT4 if bits == 4 else Format.UINT8


def _left_plain(given: Config) -> Rule:
    keys = "modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore"
    return Modules.named(name for key in keys for name in given.get(key) or ()), None


def _mxfp4(given: Config) -> list[Rule]:
    return [(Modules.named(["experts"]), _MXFP4)]


def _fp8(given: Config) -> list[Rule]:
    if "e4m3" not in (given.get("fmt") or "e4m3"):
        raise _Unsupported(f"{given['fmt']} values")
    block = _block(sides) if (sides := given.get("weight_block_size")) else (WHOLE, WHOLE)
    return [_left_plain(given), (_IN_LAYERS, Scheme(Format.FLOAT8, block, Format.FLOAT32))]


def _modelopt(given: Config) -> list[Rule]:
    if given["quant_algo"] != "MIXED_PRECISION":
        return [_left_plain(given), (_LINEAR, _modelopt_scheme(given))]
    modules = defaultdict(list)
    for module, details in _stated(given, "quantized_layers").items():
        if "quant_algo" not in details:
            raise KeyError(f"quant_algo for {module}")
        if details["quant_algo"]:
            modules[_modelopt_scheme(details)].append(module)
    return [(Modules.named(names), scheme) for scheme, names in modules.items()]


def _modelopt_scheme(given: Config) -> Scheme:
    size = given.get("group_size")
    match algorithm := given["quant_algo"].upper():
        case "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8":
            return _NVFP4._replace(block=_block([1, size or 16]))
        case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
            return _MXFP4
        case "FP8":
            return Scheme(Format.FLOAT8, (WHOLE, WHOLE), Format.FLOAT32)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return Scheme(Format.FLOAT8, (1, WHOLE), Format.FLOAT32)
        case "FP8_PB_WO" | "FP8_BLOCK_SCALES":
            return Scheme(Format.FLOAT8, _block([size or 128] * 2), Format.FLOAT32)
        case "W8A16":
            return Scheme(Format.UINT8, (1, WHOLE), Format.FLOAT32)
    raise _Unsupported(f"the {algorithm} algorithm")


def _compressed_tensors(given: Config) -> list[Rule]:
    sparsity = (given.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense" or given.get("moe_sparsity_config"):
        raise _Unsupported("sparsity")
    if given.get("transform_config"):
        raise _Unsupported("transforms")
    targets: dict[Scheme, list[str]] = defaultdict(list)
    for group in (given.get("config_groups") or {}).values():
        format = group.get("format") or given.get("format") or "naive-quantized"
        if group.get("weights") and format != "dense":
            targets[_compressed_scheme(group["weights"], format)] += _stated(group, "targets")
    ignored = [(modules, None) for modules in _targets(given.get("ignore") or [])]
    kinds = zip(*map(_targets, targets.values()), strict=True)
    return [*ignored, *(rule for kind in kinds for rule in zip(kind, targets, strict=True))]


def _targets(targets: list[str]) -> list[Modules]:
    """In their order of precedence: names, regular expressions, and then classes."""
    return [
        Modules.named(target for target in targets if not target.startswith("re:")),
        Modules.matching(*(target[3:] for target in targets if target.startswith("re:"))),
        *(modules if name in targets else Modules() for name, modules in _CLASSES.items()),
    ]


def _compressed_scheme(weights: Config, stored_as: str) -> Scheme:
    if stored_as not in _COMPRESSED_FORMATS:
        raise _Unsupported(f"the {stored_as} format")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise _Unsupported("act-order groups")
    kind, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    symmetric = weights.get("symmetric", True)
    if kind != "int" and not (kind == "float" and bits in (4, 8) and symmetric):
        raise _Unsupported(f"{'' if symmetric else 'asymmetric '}{bits}-bit {kind} weights")
    if kind == "float" and bits == 4:
        if size not in (16, 32):
            raise _Unsupported(f"4-bit floats in groups of {size!r}")
        return _NVFP4 if size == 16 else _MXFP4
    match strategy := weights.get("strategy") or ("group" if size else "tensor"):
        case "tensor":
            block = WHOLE, WHOLE
        case "channel":
            block = 1, WHOLE
        case "group":
            block = _group(size)
        case "block" if kind == "float":
            block = _block(weights["block_structure"])
        case _:
            raise _Unsupported(f"{kind} weights and the {strategy} strategy")
    scale_type = weights.get("scale_dtype")
    scales = next((format for format in PLAIN if scale_type == f"torch.{format}"), None)
    if scale_type and not scales:
        raise _Unsupported(f"{bits}-bit {kind} weights and {scale_type} scales")
    if kind == "float":
        return Scheme(Format.FLOAT8, block, scales)
    format = _integers(bits)
    is_packed = stored_as not in ("int-quantized", "naive-quantized")  # those give any integer a byte
    return Scheme(format if is_packed else Format.UINT8, block, scales, zeros=not symmetric)


def _awq(given: Config) -> list[Rule]:
    for key in ("version", "format", "checkpoint_format"):
        if (packing := (given.get(key) or "gemm").lower()) != "gemm":
            raise _Unsupported(f"{packing} packing")
    if given.get("backend") == "llm-awq":
        raise _Unsupported("llm-awq packing")
    if (bits := given.get("bits", given.get("w_bit", 4))) != 4:
        raise _Unsupported(f"{bits!r}-bit weights")
    block = _group(given.get("group_size", given.get("q_group_size", 128)))
    scheme = Scheme(Format.UINT4, block, Format.FLOAT16, zeros=bool(given.get("zero_point", True)))
    return [_left_plain(given), (_IN_LAYERS, scheme)]


def _gptq_format(given: Config) -> str:
    if given.get("is_marlin_format"):
        return "marlin"
    return str(given.get("checkpoint_format") or given.get("format") or "gptq").lower()


def _gptq(given: Config) -> list[Rule]:
    if (packing := _gptq_format(given)) not in ("gptq", "gptq_v2"):
        raise _Unsupported(f"{packing} packing")
    if (word := given.get("pack_dtype") or "int32") != "int32":
        raise _Unsupported(f"{word} words")
    if given.get("rotation") or (given.get("meta") or {}).get("rotation"):
        raise _Unsupported("a rotation")
    rules = [_left_plain(given)]
    if not isinstance(dynamic := given.get("dynamic") or {}, dict):
        raise ValueError("dynamic must be an object")
    for pattern, changes in dynamic.items():
        if not (pattern.startswith("-:") or isinstance(changes, dict)):
            raise ValueError(f"dynamic must have an object for {pattern}")
        scheme = None if pattern.startswith("-:") else _gptq_scheme(given | changes)
        rules.append((Modules.matching(re.sub("^[+-]:", "", pattern)), scheme))
    if listed := given.get("modules_in_block_to_quantize"):
        modules = Modules.named(name for names in listed for name in names)
    else:
        modules = _LINEAR if given.get("lm_head") else _IN_LAYERS
    return [*rules, (modules, _gptq_scheme(given))]


def _gptq_scheme(given: Config) -> Scheme:
    format, block = _integers(given["bits"]), _group(given.get("group_size", 128))
    if given.get("desc_act") and block[1] != WHOLE and not given.get("static_groups"):
        raise _Unsupported("act-order groups (desc_act)")
    return Scheme(format, block, Format.FLOAT16, zeros=not given.get("sym"))


_METHODS: dict[str, Callable[[Config], list[Rule]]] = {
    "mxfp4": _mxfp4,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}
