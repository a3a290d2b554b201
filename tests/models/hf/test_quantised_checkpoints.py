"""Quantised checkpoints through the transformers backend."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from expertd.models.hf.source import TransformersSource
from expertd.models.native import NativeSource
from expertd.planner.requirements import requirements_of
from expertd.rpc import wire
from expertd_kernels import Format
from tests.support import hf, models, quantised
from tests.support.kernels import REFERENCE, ROUNDING

_QUICK = "awq", "compressed-nvfp4", "gemma4-modelopt-nvfp4"
LAYOUTS = [
    pytest.param(layout, marks=() if layout in _QUICK else pytest.mark.slow) for layout in quantised.LAYOUTS
]


def assert_served_as_stored(packed, decoded):
    assert hf.logit_error(hf.oracle_of(decoded), packed, REFERENCE) <= 1e-4
    implied, real = (TransformersSource(packed, has_weights=has) for has in (False, True))
    assert requirements_of(implied, 512).experts == requirements_of(real, 512).experts
    return implied, real


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_the_native_backend_is_served(layout, tmp_path):
    packed, decoded = quantised.save_layout(layout, tmp_path)
    implied, real = assert_served_as_stored(packed, decoded)
    assert real.experts() == NativeSource(packed).experts()
    if layout != "kimi-compressed-w4a16":  # its config is silent on its vision tower
        assert implied.dense_bytes() == real.dense_bytes()


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_fp8_in_blocks_and_mxfp4_are_served(family, tmp_path):
    packed, decoded = quantised.save(family, tmp_path)
    assert hf.logit_error(hf.oracle_of(decoded), packed, REFERENCE) <= 1e-4
    assert TransformersSource(packed).experts() == NativeSource(packed).experts()


def test_deepseek_v4_is_served_as_it_is_published(tmp_path):
    config = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [16, 16]}
    writers = {
        r"ffn\.experts\.\d+\.w[123]\.": quantised.deepseek_v4,
        r"attn\.(wq_[ab]|wkv|wo_[ab])\.|shared_experts": partial(quantised.deepseek_v4, block=(16, 16)),
    }
    model = hf.build("deepseek_v4", moe_intermediate_size=32, head_dim=16)
    packed, decoded = quantised.save_quantised(model, config, writers, tmp_path)
    models.rename_tensors(packed, lambda name: name.removeprefix("model.").replace("embed_tokens", "embed"))
    models.edit_json(packed / "config.json", expert_dtype="fp4")
    _, real = assert_served_as_stored(packed, decoded)
    tokens = models.random_tokens(0, 20)  # a CPU rounds what meets MXFP4 to 8 bits, and transformers does not
    got, rounded = (hf.TransformersParts(packed, kernels=one).logits(tokens, [0]) for one in (None, ROUNDING))
    np.testing.assert_allclose(got, rounded, rtol=0, atol=1e-4)

    stored = load_file(packed / "model.safetensors")
    assert {"layers.0.ffn.experts.7.w2.scale", "layers.3.attn.wo_a.scale", "embed.weight"} <= set(stored)
    experts = sum(one.nbytes for name, one in stored.items() if re.search(r"\.experts\.", name))
    assert sum(expert.nbytes for layer in real.experts() for expert in layer.experts) == experts
    assert {one.format for layer in real.experts() for one in layer.encodings} == {Format.MXFP4}
    assert real.dense_bytes()["model.layers.0.self_attn.q_a_proj.weight"] == 16 * 64 + 4 * 2


def mxfp8(shape):
    scales = torch.randint(116, 119, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    return {"": (torch.randn(shape) * 60).to(torch.float8_e4m3fn), "_scale": scales}


def inkling_nvfp4(shape):
    tensors, _ = quantised.modelopt_nvfp4(shape)
    overall = {"_amax": torch.rand(shape[0]) + 0.5, "_outer_scale_denominator": torch.tensor(2688.0)}
    return {ending: tensors[ending] for ending in ("", "_scale")} | overall


@pytest.mark.slow
def test_inklings_own_quantisation_is_served_as_transformers_decodes_it(tmp_path):
    path = models.save(hf.build("inkling2_loop", moe_intermediate_size=32), tmp_path) / "model.safetensors"
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    for name in [name for name in tensors if re.search(r"\.experts\.w(13|2)_weight$", name)]:
        write = mxfp8 if ".1.mlp" in name else inkling_nvfp4
        tensors |= {name + ending: one for ending, one in write(tensors[name].shape).items()}
    save_file(tensors, path, {"format": "pt"})
    assert hf.logit_error(hf.oracle_of(tmp_path), tmp_path, REFERENCE) <= 1e-4
    layers = TransformersSource(tmp_path).experts()
    assert {one.format for layer in layers for one in layer.encodings} == {Format.FLOAT8, Format.NVFP4}
    assert wire.protocol_for(layers) == 4 and wire.decode_layers(wire.encode_layers(layers)) == layers
