"""GGUF files in any mix of types, the ways to name one, and those that cannot be served."""

import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest

from expertd.config.groups import ModelConfig
from expertd.models.locate import locate, open_source, within
from expertd.planner.plan import WorkerLimits
from expertd.runtime.errors import ExpertdError
from expertd_kernels import Format
from tests.support import ggufs, models
from tests.support.engines import Parts
from tests.support.kernels import REFERENCE

TOKENS = models.random_tokens(0, 20)
METADATA, TENSORS = ggufs.granite(width=32)
UP = "blk.1.ffn_up_exps.weight"


def opened(model, **options):
    config = ModelConfig(model=str(model), **options)
    return open_source(locate(config), config)


def test_mixed_k_types_match_their_decoded_weights_at_their_stored_size(tmp_path):
    # A float32 embedding makes the KV cache float32 too.
    metadata, tensors = ggufs.granite(ggufs.K_MIX | {"token_embd": None})
    parts = Parts(ggufs.write(tmp_path / "mixed.gguf", metadata, tensors), REFERENCE)
    expected = Parts(ggufs.write(tmp_path / "plain.gguf", metadata, ggufs.decoded(tensors))).logits(TOKENS)
    assert expected.std() > 0.5
    np.testing.assert_allclose(parts.logits(TOKENS), expected, rtol=0, atol=1e-4)

    sizes = {name: (one[0] if isinstance(one, tuple) else one).nbytes for name, one in tensors.items()}
    experts = sum(size for name, size in sizes.items() if "_exps" in name)
    assert sum(expert.nbytes for layer in parts.layers for expert in layer.experts) == experts
    assert sum(parts.source.dense_bytes().values()) == sum(sizes.values()) - experts
    assert all(layer.readable_in_place for layer in parts.layers)
    assert parts.source.precision == "float32 + Q4_K + Q3_K + Q6_K + Q5_K with experts in Q4_K + Q6_K"


def test_experts_of_two_sizes_are_held_in_their_stored_bytes_and_offloaded_with_the_same_bits(tmp_path):
    path = ggufs.write(tmp_path / "mixed.gguf", *ggufs.granite(ggufs.K_MIX))
    whole = Parts(path)
    large, small = (layer.experts[0].nbytes for layer in whole.layers)
    stats, expected = whole.workers[0].stats(), whole.logits(TOKENS)
    assert small < large and stats.budget_bytes == stats.resident_bytes == 4 * (small + large)
    for budget, capacity in [(large, 1), (2 * (small + large), 4)]:
        parts = Parts(path, limits=WorkerLimits(budget))
        assert (parts.logits(TOKENS) == expected).all()
        stats = parts.workers[0].stats()
        assert (stats.resident_experts, stats.budget_bytes) == (capacity, budget) and stats.misses


def test_one_warning_names_the_slower_types(tmp_path, caplog):
    opened(ggufs.write(tmp_path / "fast.gguf", *ggufs.granite(ggufs.K_MIX))).load(REFERENCE)
    assert not caplog.messages
    slow = ggufs.K_MIX | {"ffn_up_exps": Format.IQ2_XXS, "attn_output": Format.IQ3_S}
    opened(ggufs.write(tmp_path / "slow.gguf", *ggufs.granite(slow))).load(REFERENCE)
    assert caplog.messages == ["weights in IQ2_XXS + IQ3_S take a slower path than those of the other types"]


def test_quantize_is_for_plain_files_and_transformers_for_none(tmp_path):
    plain = ggufs.write(tmp_path / "plain.gguf", METADATA, TENSORS)
    parts, expected = Parts(plain, quantize=Format.INT8), Parts(plain).logits(TOKENS)
    assert parts.source.precision == "int8" and parts.layers[0].encodings[0].format is Format.INT8
    assert 0 < np.abs(parts.logits(TOKENS) - expected).mean() < 0.05 * expected.std()

    quantised = ggufs.write(tmp_path / "q.gguf", *ggufs.granite({"attn_v": Format.Q8_0}, width=32))
    with pytest.raises(ExpertdError, match="already in Q8_0; leave out --quantize"):
        opened(quantised, quantize="int4")
    with pytest.raises(ExpertdError, match="not for GGUF files"):
        opened(plain, backend="transformers")


def test_each_way_to_name_a_model_finds_its_first_part(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    ggufs.write(tmp_path / "Q8_0/m-Q8_0.gguf", METADATA, TENSORS, split_max_tensors=10)
    first, _, last = sorted((tmp_path / "Q8_0").iterdir())
    blob = ggufs.write(tmp_path / "sha256-0123", METADATA, TENSORS)
    (link := tmp_path / "m-Q4_K_M.gguf").symlink_to(blob)
    (tmp_path / "mmproj-Q4_K_M.gguf").write_bytes(b"GGUF")
    (tmp_path / "._m-Q4_K_M.gguf").write_bytes(b"\0\5\26\7")
    (tmp_path / "config.json").write_text("{}")
    (current := tmp_path / "current").symlink_to(last.relative_to(tmp_path))
    expected = {
        current: first,
        last: first,
        f"{first.parent}/*.gguf": first,
        first.parent: first,
        f"{tmp_path}:q8_0": first,
        tmp_path: link,
        link: link,
        blob: blob,
    }
    assert {model: locate(ModelConfig(model=str(model))) for model in expected} == expected
    assert within(tmp_path, ModelConfig(model="some/repository:Q8_0")) == first
    assert within(tmp_path, ModelConfig(model="hf.co/some/repository:Q8_0")) == first
    assert within(last, ModelConfig(model="any")) == first
    assert (Parts(first).logits(TOKENS) == Parts(blob).logits(TOKENS)).all()


def test_a_worker_opens_one_without_torch_or_transformers(tmp_path):
    path = ggufs.write(tmp_path / "m.gguf", METADATA, TENSORS)
    script = f"""
import pathlib, sys
import expertd.worker.main
from expertd.weights.gguf.container import open_checkpoint
print(open_checkpoint(pathlib.Path({str(path)!r})).precision, *{{"torch", "transformers"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "float32\n"


def changed(metadata=None, tensors=None, **options):
    return lambda path: ggufs.write(path, METADATA | (metadata or {}), TENSORS | (tensors or {}), **options)


def rewritten(change):
    def make(path):
        path.write_bytes(change(changed()(path).read_bytes()))
        return path

    return make


def retyped(number):
    """A tensor's name is followed by its number of dimensions, its three sizes and its type."""

    def change(content):
        at = content.index(UP.encode()) + len(UP) + 4 + 3 * 8
        return content[:at] + struct.pack("<I", number) + content[at + 4 :]

    return rewritten(change)


def split(spoil):
    def make(path):
        changed(split_max_tensors=10)(path)
        parts = sorted(path.parent.iterdir())
        return spoil(parts) or parts[0]

    return make


UNSERVABLE = {
    "does not exist": lambda path: path,
    r"is truncated, at [\d,]+ of [\d,]+ bytes": rewritten(lambda content: content[:-100]),
    "is truncated;": rewritten(lambda content: content[:200]),
    "has a damaged header": rewritten(lambda content: content[:24] + b"\xff" * 8 + content[32:]),
    "is a Git LFS pointer": rewritten(lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
    "is not a GGUF file": rewritten(lambda _: b"<!DOCTYPE html>"),
    "is GGUF version 1": rewritten(lambda content: b"GGUF\1" + content[5:]),
    "is big-endian": changed(endianess=gguf.GGUFEndian.BIG),
    f"has {UP} in TQ1_0": retyped(gguf.GGMLQuantizationType.TQ1_0),
    f"has {UP} in type 99": retyped(99),
    "damaged header; download": retyped(gguf.GGMLQuantizationType.F16),
    "no use for its tensor blk.1": changed({"granitemoe.block_count": 1}),
    "has '2' for its block_count": changed({"granitemoe.block_count": "2"}),
    "heads of no size": changed({"granitemoe.embedding_length": 2}),
    "rotates only a part": changed({"granitemoe.rope.dimension_count": 4}),
    "so leave out :Q8_0": lambda path: f"{changed()(path)}:Q8_0",
    "m.gguf:1.gguf does not exist": lambda path: f"{path}:1.gguf",
    "not all from one split set": split(
        lambda parts: parts[1].write_bytes(parts[1].read_bytes().replace(b"blk.1.", b"blk.0.")) and None
    ),
    "00002-of-00003.gguf is missing": split(lambda parts: parts[1].unlink()),
    "must end in -00001-of-00003.gguf": split(lambda parts: parts[0].rename(parts[0].with_name("m.gguf"))),
    "architecture is arctic": changed({"general.architecture": "arctic", "arctic.expert_count": 4}),
    "is a dense llama model": changed({"general.architecture": "llama", "llama.block_count": 2}),
    "is a LoRA adapter": changed({"general.type": "adapter"}),
    "is a vision projector": changed({"general.architecture": "clip"}),
    "holds no tensors": changed(tensors=dict.fromkeys(TENSORS)),
    "has no granitemoe.context_length": changed({"granitemoe.context_length": None}),
    "RoPE scaling is longrope": changed({"granitemoe.rope.scaling.type": "longrope"}),
    "differs from layer to layer": changed({"granitemoe.attention.head_count_kv": [2, 1]}),
    "num_experts_per_tok in m.gguf must be": changed({"granitemoe.expert_used_count": 5}),
    f"has no tensor {UP}": changed(tensors={UP: None}),
    r"has shape \[3, 32, 32\], but its metadata implies": changed(tensors={UP: TENSORS[UP][:3]}),
    "no use for its tensor blk.0.ffn_up_shexp": changed(
        tensors={"blk.0.ffn_up_shexp.weight": TENSORS[UP][0]}
    ),
    "has no tokenizer": changed({"tokenizer.ggml.model": "none"}),
}


@pytest.mark.parametrize("cause", UNSERVABLE)
def test_one_line_names_what_is_wrong(cause, tmp_path):
    with pytest.raises(ExpertdError, match=cause) as raised:
        opened(UNSERVABLE[cause](tmp_path / "m.gguf"))
    assert "\n" not in str(raised.value)
