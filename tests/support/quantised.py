"""Tiny quantised checkpoints, laid out as published, each with the weights that it stands for."""

import json
import re
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import models


def float8(generator, rows, columns, block):
    """Random values and scales, and what they stand for."""
    grid = -(-rows // block[0]), -(-columns // block[1])
    values = (torch.randn(grid[0] * block[0], grid[1] * block[1], generator=generator) * 60).clamp(-448, 448)
    values, scales = values.to(torch.float8_e4m3fn), (torch.rand(grid, generator=generator) + 0.5) / 400
    scales = scales.bfloat16().float()  # so that they may be stored in either
    decoded = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)  # it takes only whole blocks
    return values[:rows, :columns].contiguous(), scales, decoded[:rows, :columns].contiguous()


def mxfp4(generator, count, rows, columns):
    """The same for `count` matrices. They are decoded as `[count, columns, rows]`."""
    blocks = torch.randint(256, (count, rows, columns // 32, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def save(family, folder):
    """Gives the folders of a quantised model, and of the same one decoded."""
    generator, sizes = torch.manual_seed(0), {"hidden_size": 64, "intermediate_size": 96}
    model = models.build(family, **sizes if family == "gpt_oss" else {})
    packed, decoded = (models.save(model, folder / name) for name in ("packed", "decoded"))
    plain = {name: values.clone() for name, values in load_file(packed / "model.safetensors").items()}
    stored = dict(plain)
    for name, values in list(plain.items()):
        if family == "gpt_oss" and name.endswith("_proj"):
            count, columns, rows = stored.pop(name).shape
            stored[f"{name}_blocks"], stored[f"{name}_scales"], plain[name] = mxfp4(
                generator, count, rows, columns
            )
        elif family != "gpt_oss" and "_proj" in name and name.endswith(".weight"):
            stored[name], stored[f"{name}_scale_inv"], plain[name] = float8(generator, *values.shape, (8, 16))
    stored |= {
        name: values.bfloat16()
        for name, values in stored.items()
        if "scale_inv" in name and family == "qwen3_moe"
    }
    save_file(stored, packed / "model.safetensors")
    save_file(plain, decoded / "model.safetensors", {"format": "pt"})
    method = (
        {"quant_method": "mxfp4"}
        if family == "gpt_oss"
        else {"quant_method": "fp8", "weight_block_size": [8, 16]}
    )
    models.edit_json(packed / "config.json", quantization_config=method)
    return packed, decoded


# Each writer below takes the shape of a matrix, or of a stack of them. It gives random tensors, by the
# endings of their names, and what they stand for.

_FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _packed(codes, bits, dtype):
    """Neighbours along the last axis share an item, lowest first."""
    per_item = 8 * dtype.itemsize // bits
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % per_item))
    return (codes.unflatten(-1, (-1, per_item)) << bits * torch.arange(per_item)).sum(-1).to(dtype)


def _spread(per_group, group, columns):
    return per_group.float().repeat_interleave(group, -1)[..., :columns]


def _integers(shape, bits, group, symmetric, dtype):
    grid = *shape[:-1], -(-shape[-1] // group)
    codes, scales = torch.randint(1 << bits, shape), ((torch.rand(grid) + 0.5) / (4 << bits)).to(dtype)
    zeros = (1 << bits - 1) + (torch.zeros(grid).long() if symmetric else torch.randint(-2, 3, grid))
    decoded = (codes - _spread(zeros, group, shape[-1])) * _spread(scales, group, shape[-1])
    return codes, scales, zeros, decoded


def compressed_integers(shape, bits=4, group=32, symmetric=True):
    codes, scales, zeros, decoded = _integers(shape, bits, group, symmetric, torch.float32)
    tensors = {"_packed": _packed(codes, bits, torch.int32), "_scale": scales}
    return tensors | ({} if symmetric else {"_zero_point": _packed(zeros.T, bits, torch.int32).T}), decoded


def compressed_int8(shape):
    codes, scales, _, decoded = _integers(shape, 8, shape[-1], True, torch.float32)
    return {"": (codes - 128).char(), "_scale": scales}, decoded


def gptq(shape, bits=4, group=64, symmetric=False):
    """In version 1, which stores each zero point less one."""
    codes, scales, zeros, decoded = _integers(shape, bits, group, symmetric, torch.float16)
    tensors = {".qweight": _packed(codes, bits, torch.int32).T, ".scales": scales.T}
    tensors[".qzeros"] = _packed(zeros.T - 1, bits, torch.int32)
    return tensors | {".g_idx": torch.arange(shape[-1]).int() // group}, decoded


def awq(shape):
    def words(codes):
        eights = torch.nn.functional.pad(codes.T, (0, -len(codes) % 8)).unflatten(-1, (-1, 8))
        return _packed(eights[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4, torch.int32)

    codes, scales, zeros, decoded = _integers(shape, 4, 32, False, torch.float16)
    return {".qweight": words(codes), ".qzeros": words(zeros), ".scales": scales.T}, decoded


def modelopt_nvfp4(shape):
    codes, overall = torch.randint(16, shape), (torch.rand(()) + 0.5) / 4000
    scales = (torch.rand(*shape[:-1], shape[-1] // 16) * 100 + 50).to(torch.float8_e4m3fn)
    tensors = {"": _packed(codes, 4, torch.uint8), "_scale": scales, "_scale_2": overall}
    return tensors | {".input_scale": torch.tensor(3.0)}, _FLOAT4[codes] * _spread(
        scales, 16, shape[-1]
    ) * overall


def compressed_nvfp4(shape):
    tensors, decoded = modelopt_nvfp4(shape)
    overall = 1 / tensors["_scale_2"].reshape(1)
    return {"_packed": tensors[""], "_scale": tensors["_scale"], "_global_scale": overall}, decoded


def fp8(shape, per_channel=False):
    values = (torch.randn(shape) * 60).to(torch.float8_e4m3fn)
    scales = (torch.rand((*shape[:-1], 1) if per_channel else ()) + 0.5) / 800
    return {"": values, "_scale": scales}, values.float() * scales


def deepseek_v4(shape, block=None):
    """FP8 in blocks, or else FP4 in int8. The scales are in E8M0, and transformers decodes both."""
    if block:
        values, powers = (torch.randn(shape) * 60).to(torch.float8_e4m3fn), (116, 119)
    else:
        values, powers = torch.randint(-128, 128, (shape[0], shape[1] // 2), dtype=torch.int8), (121, 124)
    grid = [side // part for side, part in zip(shape, block or (1, 32), strict=True)]
    scales = torch.randint(*powers, grid, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    return {"": values, ".scale": scales}, Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


def transposed_stack(write, shape):
    """As ModelOpt exports gpt-oss's experts."""
    tensors, decoded = write((shape[0], shape[2], shape[1]))
    kept = {ending: one.mT if one.ndim else one for ending, one in tensors.items() if ending[:1] != "."}
    return {ending and f"_weight{ending}": one for ending, one in kept.items()}, decoded.mT


def compressed_config(format, *, ignore=("lm_head", "re:.*gate$"), **groups):
    """`groups` has the arguments of each one's weights, and perhaps its `targets`."""
    config_groups = {
        name: {"targets": weights.pop("targets", ["Linear"]), "weights": weights}
        for name, weights in groups.items()
    }
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": config_groups,
        "ignore": ignore,
    }


_IN_GROUPS = {"type": "int", "strategy": "group", "group_size": 32}
_MIXED = {f"model.layers.{n}.self_attn.{name}_proj": {"quant_algo": "FP8"} for n in range(3) for name in "qv"}
_MIXED |= {name: {"quant_algo": "W4A16_NVFP4"} for name in ("model.layers.2.mlp.experts", "lm_head")}
_QWEN_MIXED = {
    f"model.language_model.layers.{n}.{module}": {"quant_algo": algorithm}
    for n in range(3)
    for algorithm, modules in {
        "FP8": ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.out_proj", "self_attn"],
        "W4A16_NVFP4": ["mlp.experts", "mlp.shared_expert"],
    }.items()
    for module in modules
} | {"lm_head": {"quant_algo": "W4A16_NVFP4"}}
_NEMOTRON_MIXED = {
    f"backbone.layers.{n}.mixer.{module}": {"quant_algo": algorithm}
    for layers, algorithm, modules in [
        ((0, 3), "FP8", ["in_proj", "out_proj"]),
        ((1, 4), "W4A16_NVFP4", ["shared_experts"]),
        ((1, 4), "W4A16_NVFP4", [f"experts.{e}.{role}_proj" for e in range(8) for role in ("up", "down")]),
    ]
    for n in layers
    for module in modules
}
# A family, its config, and the writer for the first pattern that is found in a matrix's name.
LAYOUTS = {
    "modelopt-nvfp4": (
        "granitemoe",
        {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.0.self_attn*"]},
        {r"experts|1\.self_attn": modelopt_nvfp4},
    ),
    "modelopt-mixed": (
        "qwen3_moe",
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED},
        {"[qv]_proj": fp8, r"2\.mlp\.experts|lm_head": modelopt_nvfp4},
    ),
    "modelopt-stacked": (
        "gpt_oss",
        {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*router"]},
        {"experts": partial(transposed_stack, modelopt_nvfp4), "_proj": modelopt_nvfp4},
    ),
    "compressed-nvfp4": (
        "deepseek_v3",
        compressed_config("nvfp4-pack-quantized", all={"type": "float", "num_bits": 4, "group_size": 16}),
        {"_proj": compressed_nvfp4},
    ),
    "compressed-fp8-stacked": (
        "granitemoe",
        compressed_config("float-quantized", all={"type": "float", "strategy": "channel"}),
        {"_proj|put_linear": partial(fp8, per_channel=True)},
    ),
    "compressed-w4a16-w8a16": (
        "glm4_moe",
        compressed_config(
            "pack-quantized",
            ignore=["re:.*gate$", "model.layers.0.self_attn.q_proj"],
            others={"num_bits": 8, "symmetric": False, "targets": ["Linear", "Embedding"], **_IN_GROUPS},
            experts={"num_bits": 4, "targets": [r"re:.*\.experts"], **_IN_GROUPS},
        ),
        {
            r"\.experts": compressed_integers,
            r"(?<!0\.self_attn\.q)_proj|lm_head|embed": partial(compressed_integers, bits=8, symmetric=False),
        },
    ),
    "compressed-int8-stacked": (
        "granitemoe",
        compressed_config("int-quantized", all={"strategy": "channel"}),
        {"_proj|put_linear": compressed_int8},
    ),
    "awq": (
        "qwen2_moe",
        {"quant_method": "awq", "group_size": 32, "modules_to_not_convert": ["gate", "k_proj"]},
        {"[^k]_proj|shared_expert_gate": awq},
    ),
    "gptq": (
        "mixtral",
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "lm_head": True}
        | {"dynamic": {r"-:.*\.o_proj": {}, r"+:.*\.w2": {"bits": 8}}},
        {"w2": partial(gptq, bits=8), r"[qkv]_proj|w[13]|lm_head|\.gate": gptq},
    ),
    "qwen3.5-modelopt-mixed": (
        "qwen3_5_moe",
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": _QWEN_MIXED},
        {r"in_proj_(qkv|z)|linear_attn.out_proj|self_attn": fp8, r"experts?\.|lm_head": modelopt_nvfp4},
    ),
    "nemotron-modelopt-mixed": (
        "nemotron_h",
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": _NEMOTRON_MIXED},
        {r"mixer\.(in|out)_proj": fp8, "experts": modelopt_nvfp4},
    ),
    "kimi-compressed-w4a16": (
        "kimi_k25",
        compressed_config(
            "pack-quantized",
            ignore=[
                "lm_head",
                "re:.*self_attn.*",
                "re:.*shared_experts.*",
                r"re:.*mlp\.(gate|up|down)_proj.*",
            ],
            group_0={"num_bits": 4, **_IN_GROUPS},
        ),
        {r"\.experts\.": compressed_integers},
    ),
    "gemma4-modelopt-nvfp4": (
        "gemma4",
        {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*self_attn*", "*.mlp*", "*router*"]},
        {r"\.experts\.": modelopt_nvfp4},
    ),
}
_ONE_BY_ONE = "modelopt-nvfp4", "qwen3.5-modelopt-mixed", "gemma4-modelopt-nvfp4"
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 96, "num_attention_heads": 2}
_SIZES |= {"head_dim": 16, "shared_expert_intermediate_size": 160}
_LATENT = {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 48, "v_head_dim": 16, "head_dim": 6}
_OWN_SIZES = {
    "deepseek_v3": _LATENT,
    "kimi_k25": _LATENT,
    "nemotron_h": {"moe_shared_expert_intermediate_size": 160},
}


def save_layout(layout, folder):
    """Gives the folders of a model in one of `LAYOUTS`, and of the same one decoded."""
    family, config, writers = LAYOUTS[layout]
    model = models.build(family, **_SIZES | _OWN_SIZES.get(family, {}))
    return save_quantised(model, config, writers, folder, one_by_one=layout in _ONE_BY_ONE)


def save_quantised(model, config, writers, folder, one_by_one=False):
    """The same for any model."""
    packed, decoded = (models.save(model, folder / name) for name in ("packed", "decoded"))
    plain = {name: values.clone() for name, values in load_file(decoded / "model.safetensors").items()}
    stored = {}
    torch.manual_seed(0)
    for name, values in _one_by_one(plain) if one_by_one else plain.items():
        write = next((write for pattern, write in writers.items() if re.search(pattern, name)), None)
        tensors = {"": values}
        if write and values.ndim > 1 and not name.endswith("bias"):
            tensors, values[:] = write(values.shape)
        for ending, one in tensors.items():
            stored[(name.removesuffix(".weight") if ending[:1] == "." else name) + ending] = one.contiguous()
    save_file(stored, packed / "model.safetensors")
    save_file(plain, decoded / "model.safetensors", {"format": "pt"})
    if "quant_algo" in config:
        (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    elif model.config.model_type == "kimi_k25":
        text = json.loads((packed / "config.json").read_text())["text_config"]
        models.edit_json(packed / "config.json", text_config=text | {"quantization_config": config})
    else:
        models.edit_json(packed / "config.json", quantization_config=config)
    return packed, decoded


def _one_by_one(tensors):
    """Views of stacked experts, under the names that ModelOpt exports them by."""
    for name, values in tensors.items():
        if not (found := re.fullmatch(r"(.*)\.(\w+put_linear\.weight|experts\.\w+_proj)", name)):
            yield name, values
            continue
        block, stack = found.groups()
        roles = ["gate", "up"] if stack in ("input_linear.weight", "experts.gate_up_proj") else ["down"]
        for number, expert in enumerate(values):
            for role, matrix in zip(roles, expert.chunk(len(roles)), strict=True):
                yield f"{block}.experts.{number}.{role}_proj.weight", matrix
