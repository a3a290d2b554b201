"""The generated models that tokens/s are measured on, and the workloads."""

import math
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import true_width
from timing import DEVICE, REHEARSAL

from expertd.weights.gguf.container import read_headers
from expertd.weights.gguf.header import GgufHeader

FOLDER = Path(os.environ.get("GPU_CHECK_MODELS", tempfile.gettempdir()))
_USABLE_MEMORY = 0.86  # of the card's, for weights. Caches and scratch get the rest.


class Workload(NamedTuple):
    name: str
    streams: int
    prompt: int  # tokens of each stream
    steps: int  # of decode. With none, the prefill is timed.

    def prompts(self, rng: np.random.Generator, vocabulary: int) -> list[list[int]]:
        return rng.integers(3, vocabulary, (self.streams, self.prompt)).tolist()


STREAMS, SHORT_PROMPT, LONG_PROMPT, STEPS = (2, 1, 2, 1) if REHEARSAL else (16, 64, 2048, 48)
WORKLOADS = [
    Workload("decode", 1, SHORT_PROMPT, STEPS),
    Workload(f"decode of {STREAMS} streams", STREAMS, SHORT_PROMPT, STEPS),
    Workload(f"prefill of {LONG_PROMPT:,}", 1, LONG_PROMPT, 0),
]


class Generated(NamedTuple):
    title: str
    model: true_width.Model
    stored_layers: int
    bf16: bool = True

    def path(self) -> Path:
        """Writes the file, unless an earlier stage has."""
        path = FOLDER / f"{self.model.architecture}-{self.stored_layers}-{self.format}.gguf"
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=FOLDER) as name:
                folder, model = _with_tokenizer(Path(name)), self.model._replace(layers=self.stored_layers)
                true_width.write(model, model.layers, folder / "part", bf16=self.bf16, tokenizer=folder)
                (folder / "part").rename(path)
        return path

    @property
    def format(self) -> str:
        return "bf16" if self.bf16 else "Q4_K_M"

    def layers_that_fit(self) -> int:
        header, depths = read_headers(self.path()), range(self.model.layers, 0, -self.stored_layers)
        memory = math.inf if REHEARSAL else torch.cuda.get_device_properties(DEVICE).total_memory
        for layers in depths:
            if sum(one.nbytes for one in deepened(header, layers).tensors.values()) < _USABLE_MEMORY * memory:
                return layers
        raise RuntimeError(f"not even {self.stored_layers} layers of {self.title} fit on the card")

    def row(self, layers: int, what: str) -> str:
        depth = "" if layers == self.model.layers else f", only {layers} of {self.model.layers} layers"
        return f"{self.title}, {self.format}{depth}: {what}"


def _with_tokenizer(folder: Path) -> Path:
    from tests.support import models  # which takes seconds

    models.tokenizer(scripts=[]).save_pretrained(folder)
    missing = {"bos_token": models.SPECIAL[models.END], "chat_template": models.TEMPLATE}
    models.edit_json(folder / "tokenizer_config.json", **missing)
    return folder


def expert_bytes(header: GgufHeader) -> int:
    return sum(tensor.nbytes for name, tensor in header.tensors.items() if "_exps" in name)


def deepened(header: GgufHeader, layers: int) -> GgufHeader:
    """Later layers read the bytes of the stored ones. Each still gets its own copy on the device."""
    key = f"{header.metadata['general.architecture']}.block_count"
    tensors = dict(header.tensors)
    for name, entry in header.tensors.items():
        if found := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            repeats = range(int(found[1]), layers, header.metadata[key])
            tensors |= {f"blk.{layer}.{found[2]}": entry for layer in repeats}
    return GgufHeader(header.metadata | {key: layers}, tensors)


if REHEARSAL:
    _TOY = true_width.qwen3(32, 8, 32, 32)._replace(layers=2, vocabulary=300)
    _TOY_HYBRID = true_width.qwen3_5(32, 8, 32, 32, 2)._replace(layers=4, vocabulary=300)
    MODELS = {"qwen3": Generated("Toy Qwen3", _TOY, 1), "qwen3.5": Generated("Toy Qwen3.5", _TOY_HYBRID, 4)}
    _TOY_BLOCKS = true_width.qwen3(256, 8, 32, 256)._replace(layers=2, vocabulary=30_000)
    QUANTISED = Generated("Toy Qwen3", _TOY_BLOCKS, 2, bf16=False)
else:
    MODELS = {
        "qwen3": Generated("Qwen3-30B-A3B", true_width.qwen3(), 2),
        "qwen3.5": Generated("Qwen3.5-35B-A3B", true_width.qwen3_5(), 4),
    }
    QUANTISED = Generated("Qwen3-30B-A3B", true_width.qwen3(), 48, bf16=False)
