"""Tiny GGUF files: converted by llama.cpp's own converter, or written here in any mix of types."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from tokenizers import pre_tokenizers

from expertd_kernels import Format
from tests.support import models
from tests.support.encodings import random_blocks

LLAMA_CPP = Path(__file__).parents[2] / ".tools/llama.cpp"
# The converter knows a pre-tokenizer by a hash of its output, and so does not know that of the tiny models.
_CONVERT = """
import json, sys
import convert_hf_to_gguf
from conversion.base import TextModel
from conversion.gemma import Gemma4Model

TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
Gemma4Model.set_vocab = TextModel._set_vocab_gpt2
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()
"""
# As in a Q4_K_M, the types differ by projection and by layer.
K_MIX = {
    "token_embd": Format.Q6_K,
    "attn_q": Format.Q4_K,
    "attn_k": Format.Q5_K,
    "attn_v": Format.Q6_K,
    "attn_output": Format.Q3_K,
    "ffn_gate_exps": Format.Q4_K,
    "ffn_up_exps": Format.Q4_K,
    "blk.0.ffn_down_exps": Format.Q6_K,
    "blk.1.ffn_down_exps": Format.Q4_K,
}


def convert(jobs):
    """Each job is a folder, the file to write, and the converter's options. One process does them all."""
    if not (LLAMA_CPP / "convert_hf_to_gguf.py").exists():
        pytest.skip("needs llama.cpp's converter: run `make llama-cpp`")
    lines = [[str(folder), f"--outfile={file}", "--no-lazy", *options] for folder, file, options in jobs]
    run = subprocess.run(
        [sys.executable, "-B", "-c", _CONVERT, json.dumps(lines)],
        cwd=LLAMA_CPP,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr[-3000:]


def write(path, metadata, tensors, **options):
    """A tensor is an array, or its stored bytes and their type. None leaves a key or a tensor out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            items = gguf.GGUFValueType.UINT64 if key.endswith("multipliers") else None
            writer.add_key_value(key, value, kind, items)
    for name, tensor in tensors.items():
        if tensor is not None:
            values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """What `write` takes."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {one.name: (np.array(one.data), one.tensor_type) for one in reader.tensors}


def decoded(tensors):
    return {name: gguf.dequantize(*one) if isinstance(one, tuple) else one for name, one in tensors.items()}


def granite(formats=None, width=256):
    """The metadata and tensors of a seeded model. `formats` is by the ends of names; the rest is float32."""
    rng, sizes = np.random.default_rng(0), {"embedding_length": width, "feed_forward_length": width}
    sizes |= {"block_count": 2, "context_length": 2048, "expert_count": 4, "expert_used_count": 2}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2, "logit_scale": 1.0}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-6}
    tokens = [*models.SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    metadata = {
        "general.architecture": "granitemoe",
        **{f"granitemoe.{key}": value for key, value in sizes.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in models.SPECIAL else 1 for token in tokens],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.eos_token_id": models.END,
        "tokenizer.chat_template": models.TEMPLATE,
    }
    block = {"attn_norm": (), "attn_q": (width,), "attn_k": (width // 2,), "attn_v": (width // 2,)}
    block |= {"attn_output": (width,), "ffn_norm": (), "ffn_gate_inp": (4,)}
    block |= {f"ffn_{role}_exps": (4, width) for role in ("gate", "up", "down")}
    shapes = {"token_embd": (len(tokens),), "output_norm": ()}
    shapes |= {f"blk.{layer}.{name}": rows for layer in range(2) for name, rows in block.items()}

    def tensor(name, rows):
        format = next((format for end, format in (formats or {}).items() if name.endswith(end)), None)
        if not format:
            return rng.normal(0 if rows else 1, width**-0.5, (*rows, width)).astype(np.float32)
        blocks = random_blocks(rng, int(np.prod(rows)), width, format, width**-0.5)
        return blocks.reshape(*rows, -1), gguf.GGMLQuantizationType[format.traits.gguf]

    return metadata, {f"{name}.weight": tensor(name, rows) for name, rows in shapes.items()}
