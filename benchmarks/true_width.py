"""Writes a GGUF file of a published model's width and types, with random blocks, for measuring speed.

A model that is cut to a few layers has Granite's vocabulary, so that its head does not outweigh them.
"""

import argparse
import functools
import json
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from servers import MODEL

from expertd_kernels import Format

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.encodings import random_blocks

Tensors = dict[str, tuple[Format, tuple[int, ...]]]
Shapes = dict[str, tuple[int, ...]]
F32 = Format.FLOAT32
NEMOTRON = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"  # Mamba 2, experts and attention
EMBEDDING_SIZE, WEIGHT_SIZE = 4.0, 0.02  # the routing then follows the token, and stays varied
POOL_BLOCKS = 100_003


def as_q4_k_m(layer: int, layers: int, plain: Shapes, **matrices: tuple[int, ...]) -> Tensors:
    """The outer eighths of the layers, and every third between them, have more bits in some matrices."""
    eighth = layers // 8
    more_bits = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2

    def format(name: str, columns: int) -> Format:
        if more_bits and name.startswith(("attn_v", "attn_qkv", "ffn_down")):
            return Format.Q8_0 if columns % 256 else Format.Q6_K
        return Format.Q5_0 if columns % 256 else Format.Q4_K

    quantised = {f"{name}.weight": (format(name, shape[-1]), shape) for name, shape in matrices.items()}
    return {name: (F32, shape) for name, shape in plain.items()} | quantised


def norms(size: int, names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names.split()}


def attention(width: int, queries: int, keys: int) -> Shapes:
    return {
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
    }


def mlp(ending: str, *shape: int, gated: bool = True) -> Shapes:
    """`shape` is that of the up matrix, or of the experts' stack of them."""
    inputs = {f"ffn_{role}{ending}": shape for role in (("gate", "up") if gated else ("up",))}
    return inputs | {f"ffn_down{ending}": (*shape[:-2], shape[-1], shape[-2])}


def gemma_layer(layer: int, layers: int) -> Tensors:
    slides = layer % 6 != 5
    plain = norms(
        2816,
        "attn_norm post_attention_norm ffn_norm post_ffw_norm post_ffw_norm_1 post_ffw_norm_2 pre_ffw_norm_2",
    )
    plain |= norms(256 if slides else 512, "attn_q_norm attn_k_norm") | {"layer_output_scale.weight": (1,)}
    plain |= {
        "ffn_gate_inp.weight": (128, 2816),
        "ffn_gate_inp.scale": (2816,),
        "ffn_down_exps.scale": (128,),
    }
    matrices = attention(2816, 4096, 2048) if slides else attention(2816, 8192, 1024)
    if not slides:
        del matrices["attn_v"]
    matrices |= {"ffn_gate_up_exps": (128, 1408, 2816), "ffn_down_exps": (128, 2816, 704)}
    return as_q4_k_m(layer, layers, plain, **matrices, **mlp("", 2112, 2816))


def nemotron_layer(layer: int, layers: int) -> Tensors:
    plain = norms(2688, "attn_norm")
    if NEMOTRON[layer] == "*":
        return as_q4_k_m(layer, layers, plain, **attention(2688, 4096, 256))
    if NEMOTRON[layer] == "E":
        plain |= {"ffn_gate_inp.weight": (128, 2688), "exp_probs_b.bias": (128,)}
        experts = mlp("_exps", 128, 1856, 2688, gated=False)
        return as_q4_k_m(layer, layers, plain, **experts, **mlp("_shexp", 3712, 2688, gated=False))
    plain |= {"ssm_conv1d.weight": (6144, 4), "ssm_conv1d.bias": (6144,), "ssm_norm.weight": (8, 512)}
    plain |= {"ssm_a": (64, 1), "ssm_d": (64, 1), "ssm_dt.bias": (64,)}
    return as_q4_k_m(layer, layers, plain, ssm_in=(10304, 2688), ssm_out=(2688, 4096))


def gpt_oss_layer(layer: int, layers: int) -> Tensors:
    matrices = {
        "attn_q": (Format.Q8_0, (4096, 2880)),
        "attn_k": (Format.Q8_0, (512, 2880)),
        "attn_v": (Format.Q8_0, (512, 2880)),
        "attn_output": (Format.Q8_0, (2880, 4096)),
        "ffn_gate_inp": (F32, (32, 2880)),
        **{f"ffn_{role}_exps": (Format.MXFP4_GGUF, (32, 2880, 2880)) for role in ("gate", "up", "down")},
    }
    return {
        "attn_norm.weight": (F32, (2880,)),
        "attn_sinks.weight": (F32, (64,)),
        "post_attention_norm.weight": (F32, (2880,)),
        **{f"{name}.weight": matrix for name, matrix in matrices.items()},
        **{f"{name}.bias": (F32, shape[:-1]) for name, (_, shape) in matrices.items()},
    }


class Model(NamedTuple):
    architecture: str
    layer: Callable[[int, int], Tensors]
    layers: int
    vocabulary: int
    embeddings: Format
    head: Format  # even where the published one is tied, since random weights would then repeat one token
    keys: dict[str, Any]
    layer_keys: Callable[[int], dict[str, int | bool]] = lambda layer: {}


def qwen3(width: int = 2048, heads: int = 32, experts: int = 128, inner: int = 768) -> Model:
    """Qwen3-30B-A3B by default."""

    def layer(layer: int, layers: int) -> Tensors:
        plain = norms(width, "attn_norm ffn_norm") | norms(128, "attn_q_norm attn_k_norm")
        plain |= {"ffn_gate_inp.weight": (experts, width)}
        mixer = attention(width, 128 * heads, 128 * (heads // 8))
        return as_q4_k_m(layer, layers, plain, **mixer, **mlp("_exps", experts, inner, width))

    return Model(
        *("qwen3moe", layer, 48, 151_936, Format.Q4_K, Format.Q6_K),
        {"embedding_length": width, "feed_forward_length": 6144, "expert_feed_forward_length": inner}
        | {"expert_count": experts, "expert_used_count": experts // 16, "context_length": 40_960}
        | {"attention.head_count": heads, "attention.head_count_kv": heads // 8, "rope.freq_base": 1e6}
        | {"attention.key_length": 128, "attention.value_length": 128}
        | {"attention.layer_norm_rms_epsilon": 1e-6},
    )


def qwen3_5(
    width: int = 2048, heads: int = 16, experts: int = 256, inner: int = 512, scan_heads: int = 32
) -> Model:
    """Qwen3.5-35B-A3B by default."""
    scan = 128 * scan_heads

    def layer(layer: int, layers: int) -> Tensors:
        plain = norms(width, "attn_norm post_attention_norm")
        plain |= {"ffn_gate_inp.weight": (experts, width), "ffn_gate_inp_shexp.weight": (width,)}
        if layer % 4 == 3:
            plain |= norms(256, "attn_q_norm attn_k_norm")
            mixer = attention(width, 256 * heads, 256 * (heads // 8)) | {"attn_q": (512 * heads, width)}
        else:
            plain |= norms(128, "ssm_norm") | {"ssm_conv1d.weight": (2 * scan, 4)}
            plain |= {"ssm_a": (scan_heads,), "ssm_dt.bias": (scan_heads,)}
            mixer = {"attn_qkv": (2 * scan, width), "attn_gate": (scan, width), "ssm_out": (width, scan)}
            mixer |= {"ssm_alpha": (scan_heads, width), "ssm_beta": (scan_heads, width)}
        feed_forward = mlp("_exps", experts, inner, width) | mlp("_shexp", inner, width)
        return as_q4_k_m(layer, layers, plain, **mixer, **feed_forward)

    return Model(
        *("qwen35moe", layer, 40, 248_320, Format.Q4_K, Format.Q6_K),
        {"embedding_length": width, "context_length": 262_144, "rope.freq_base": 1e7}
        | {"expert_feed_forward_length": inner, "expert_shared_feed_forward_length": inner}
        | {"expert_count": experts, "expert_used_count": experts // 32}
        | {"attention.head_count": heads, "attention.head_count_kv": heads // 8}
        | {"attention.key_length": 256, "attention.value_length": 256, "full_attention_interval": 4}
        | {"attention.layer_norm_rms_epsilon": 1e-6}
        | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "ssm.conv_kernel": 4}
        | {"ssm.state_size": 128, "ssm.group_count": scan_heads // 2, "ssm.time_step_rank": scan_heads}
        | {"ssm.inner_size": scan},
    )


MODELS = {
    "qwen3-30b": qwen3(),
    "gpt-oss-20b": Model(
        *("gpt-oss", gpt_oss_layer, 24, 201_088, Format.Q8_0, Format.Q8_0),
        {"embedding_length": 2880, "feed_forward_length": 2880, "expert_feed_forward_length": 2880}
        | {"expert_count": 32, "expert_used_count": 4, "context_length": 131_072, "rope.freq_base": 1.5e5}
        | {"attention.head_count": 64, "attention.head_count_kv": 8, "attention.layer_norm_rms_epsilon": 1e-5}
        | {"attention.key_length": 64, "attention.value_length": 64, "attention.sliding_window": 128},
    ),
    "qwen3.5-35b": qwen3_5(),
    "gemma4-26b": Model(
        *("gemma4", gemma_layer, 30, 262_144, Format.Q6_K, Format.Q6_K),
        {"embedding_length": 2816, "feed_forward_length": 2112, "expert_feed_forward_length": 704}
        | {"expert_count": 128, "expert_used_count": 8, "context_length": 262_144, "rope.freq_base": 1e6}
        | {"attention.head_count": 16, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base_swa": 1e4}
        | dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), 512)
        | dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), 256
        )
        | {"attention.sliding_window": 1024, "attention.shared_kv_layers": 0}
        | {"final_logit_softcapping": 30.0, "embedding_length_per_layer_input": 0},
        lambda n: {
            "attention.sliding_window_pattern": n % 6 != 5,
            "attention.head_count_kv": 2 if n % 6 == 5 else 8,
        },
    ),
    "nemotron-30b": Model(
        *("nemotron_h_moe", nemotron_layer, 52, 131_072, Format.Q5_0, Format.Q8_0),
        {
            "embedding_length": 2688,
            "expert_feed_forward_length": 1856,
            "expert_shared_feed_forward_length": 3712,
        }
        | {"expert_count": 128, "expert_used_count": 6, "expert_shared_count": 1, "context_length": 262_144}
        | {"expert_weights_norm": True, "expert_weights_scale": 2.5, "rope.scaling.finetuned": False}
        | {"attention.head_count": 32, "attention.layer_norm_rms_epsilon": 1e-5, "ssm.conv_kernel": 4}
        | {"attention.key_length": 128, "attention.value_length": 128, "attention.layer_norm_epsilon": 1e-5}
        | {"ssm.state_size": 128, "ssm.group_count": 8, "ssm.time_step_rank": 64, "ssm.inner_size": 4096},
        lambda n: {
            "attention.head_count_kv": 2 if NEMOTRON[n] == "*" else 0,
            "feed_forward_length": 1856 if NEMOTRON[n] == "E" else 0,
        },
    ),
}


def add_tokenizer(writer: gguf.GGUFWriter, at_least: int, folder: Path | None) -> int:
    """The folder's or else Granite's, with made-up words after it. Returns its size."""
    saved, config = (
        json.loads((folder / name if folder else Path(hf_hub_download(MODEL, name))).read_bytes())
        for name in ("tokenizer.json", "tokenizer_config.json")
    )
    special = {token["content"]: token["id"] for token in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get) + [f"word{index}" for index in range(len(ids), at_least)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in saved["model"]["merges"]])
    writer.add_bos_token_id(ids[config["bos_token"]])
    writer.add_eos_token_id(ids[config["eos_token"]])
    writer.add_chat_template(config["chat_template"])
    return len(tokens)


def stored_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-1], format.row_items(shape[-1])


@functools.cache
def random_pool(format: Format, size: float) -> np.ndarray:
    """Blocks that every matrix repeats, each from its own start."""
    rng = np.random.default_rng(0)
    if format is Format.BFLOAT16:
        return format.narrow(size * rng.standard_normal(256 * POOL_BLOCKS - 1, np.float32))
    return random_blocks(rng, POOL_BLOCKS, format.traits.values, format, size)


def values(rng: np.random.Generator, name: str, format: Format, shape: tuple[int, ...]) -> np.ndarray:
    if format is F32:
        mean = -1 if name.endswith("ssm_a") else 1 if re.search("norm|scale|rope_freqs", name) else 0
        return rng.normal(mean, WEIGHT_SIZE, shape).astype(np.float32)
    size = EMBEDDING_SIZE if name.startswith("token_embd") else WEIGHT_SIZE
    pool, stored = random_pool(format, size), stored_shape(format, shape)
    return np.resize(np.roll(pool, rng.integers(len(pool)), 0).reshape(-1)[: math.prod(stored)], stored)


def write(model: Model, layers: int, path: Path, *, bf16: bool, tokenizer: Path | None = None) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    listed = {key: [model.layer_keys(n)[key] for n in range(layers)] for key in model.layer_keys(0)}
    for key, value in (model.keys | listed | {"block_count": layers}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{model.architecture}.{key}", value, kind)
    table = (
        add_tokenizer(writer, model.vocabulary if layers == model.layers else 0, tokenizer),
        model.keys["embedding_length"],
    )
    tensors: Tensors = {
        "token_embd.weight": (model.embeddings, table),
        "output.weight": (model.head, table),
        **({"rope_freqs.weight": (F32, (256,))} if model.architecture == "gemma4" else {}),
        "output_norm.weight": (F32, table[1:]),
        **{f"blk.{i}.{name}": one for i in range(layers) for name, one in model.layer(i, layers).items()},
    }
    if bf16:
        tensors = {
            name: (F32 if format is F32 else Format.BFLOAT16, shape)
            for name, (format, shape) in tensors.items()
        }
    for name, (format, shape) in tensors.items():
        type_name = format.traits.gguf or ("F32" if format is F32 else "BF16")
        stored, kind = stored_shape(format, shape), gguf.GGMLQuantizationType[type_name]
        writer.add_tensor_info(
            name, stored, format.storage, math.prod(stored) * format.storage.itemsize, kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, (format, shape) in tensors.items():
        writer.write_tensor_data(values(rng, name, format, shape))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, help="all of them by default")
    parser.add_argument("--bf16", action="store_true", help="instead of Q4_K_M, or of gpt-oss's MXFP4")
    options = parser.parse_args()
    model = MODELS[options.model]
    write(model, options.layers or model.layers, options.file, bf16=options.bf16)
    print(f"{options.file}: {options.file.stat().st_size / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
