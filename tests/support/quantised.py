"""Tiny checkpoints in FP8 and MXFP4, laid out as published. transformers decodes them too."""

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
