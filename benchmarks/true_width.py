"""Writes a GGUF file of a published model's width and types, with random blocks, for measuring speed.

A model that is cut to a few layers has Granite's vocabulary, so that its head does not outweigh them.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from servers import MODEL

from expertd_kernels import Format

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.encodings import random_blocks

Tensors = dict[str, tuple[Format, tuple[int, ...]]]
F32 = Format.FLOAT32
EMBEDDING_SIZE, WEIGHT_SIZE = 4.0, 0.02  # the routing then follows the token, and stays varied
POOL_BLOCKS = 100_003


def qwen3_layer(layer: int, layers: int) -> Tensors:
    """In Q4_K_M, the outer eighths of the layers, and every third between them, have more bits."""
    eighth = layers // 8
    more_bits = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    finer = Format.Q6_K if more_bits else Format.Q4_K
    return {
        "attn_norm.weight": (F32, (2048,)),
        "attn_q.weight": (Format.Q4_K, (4096, 2048)),
        "attn_k.weight": (Format.Q4_K, (512, 2048)),
        "attn_v.weight": (finer, (512, 2048)),
        "attn_q_norm.weight": (F32, (128,)),
        "attn_k_norm.weight": (F32, (128,)),
        "attn_output.weight": (Format.Q4_K, (2048, 4096)),
        "ffn_norm.weight": (F32, (2048,)),
        "ffn_gate_inp.weight": (F32, (128, 2048)),
        "ffn_gate_exps.weight": (Format.Q4_K, (128, 768, 2048)),
        "ffn_up_exps.weight": (Format.Q4_K, (128, 768, 2048)),
        "ffn_down_exps.weight": (finer, (128, 2048, 768)),
    }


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
    head: Format
    keys: dict[str, int | float]


MODELS = {
    "qwen3-30b": Model(
        *("qwen3moe", qwen3_layer, 48, 151_936, Format.Q4_K, Format.Q6_K),
        {"embedding_length": 2048, "feed_forward_length": 6144, "expert_feed_forward_length": 768}
        | {"expert_count": 128, "expert_used_count": 8, "context_length": 40_960, "rope.freq_base": 1e6}
        | {"attention.head_count": 32, "attention.head_count_kv": 4, "attention.layer_norm_rms_epsilon": 1e-6}
        | {"attention.key_length": 128, "attention.value_length": 128},
    ),
    "gpt-oss-20b": Model(
        *("gpt-oss", gpt_oss_layer, 24, 201_088, Format.Q8_0, Format.Q8_0),
        {"embedding_length": 2880, "feed_forward_length": 2880, "expert_feed_forward_length": 2880}
        | {"expert_count": 32, "expert_used_count": 4, "context_length": 131_072, "rope.freq_base": 1.5e5}
        | {"attention.head_count": 64, "attention.head_count_kv": 8, "attention.layer_norm_rms_epsilon": 1e-5}
        | {"attention.key_length": 64, "attention.value_length": 64, "attention.sliding_window": 128},
    ),
}


def add_tokenizer(writer: gguf.GGUFWriter, at_least: int) -> int:
    """Granite's, with made-up words after it. Returns its size."""
    saved = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    config = json.loads(Path(hf_hub_download(MODEL, "tokenizer_config.json")).read_bytes())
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


def values(rng: np.random.Generator, name: str, format: Format, shape: tuple[int, ...]) -> np.ndarray:
    if format is F32:
        return rng.normal(1 if "norm" in name else 0, WEIGHT_SIZE, shape).astype(np.float32)
    size = EMBEDDING_SIZE if name.startswith("token_embd") else WEIGHT_SIZE
    pool = random_blocks(rng, POOL_BLOCKS, format.traits.values, format, size)
    return np.resize(pool, stored_shape(format, shape))


def write(model: Model, layers: int, path: Path) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in (model.keys | {"block_count": layers}).items():
        (writer.add_uint32 if isinstance(value, int) else writer.add_float32)(
            f"{model.architecture}.{key}", value
        )
    table = (
        add_tokenizer(writer, model.vocabulary if layers == model.layers else 0),
        model.keys["embedding_length"],
    )
    tensors: Tensors = {
        "token_embd.weight": (model.embeddings, table),
        "output.weight": (model.head, table),
        "output_norm.weight": (F32, table[1:]),
        **{f"blk.{i}.{name}": one for i in range(layers) for name, one in model.layer(i, layers).items()},
    }
    for name, (format, shape) in tensors.items():
        stored, kind = stored_shape(format, shape), gguf.GGMLQuantizationType[format.traits.gguf or "F32"]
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
    options = parser.parse_args()
    model = MODELS[options.model]
    write(model, options.layers or model.layers, options.file)
    print(f"{options.file}: {options.file.stat().st_size / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
