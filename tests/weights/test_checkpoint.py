"""Checkpoints as people have them, sound and not."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from expertd.runtime.errors import ExpertdError
from expertd.weights import hub
from expertd.weights.checkpoint import Checkpoint
from tests.support import models
from tests.support.engines import Parts

TOKENS = models.random_tokens(0, 20)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "a model")


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def same_logits(a, b):
    return (Parts(a).logits(TOKENS) == Parts(b).logits(TOKENS)).all()


@pytest.mark.parametrize("family", models.FAMILIES)
def test_published_names_transformers_5_names_and_shards_agree(family, tmp_path):
    model = models.build(family)
    published = models.save(model, tmp_path / "published")
    renamed = models.save(model, tmp_path / "renamed", save_original_format=False)
    sharded = models.save(model, tmp_path / "sharded", max_shard_size="100KB")
    names = [load_file(one / "model.safetensors").keys() for one in (published, renamed)]
    assert (names[0] == names[1]) == (family in ("gpt_oss", "gemma4"))  # which has only the one form
    assert len(Checkpoint(sharded).shards) > 2
    assert same_logits(published, renamed) and same_logits(published, sharded)


def test_rope_theta_means_what_rope_parameters_does(tiny, folder, tmp_path):
    models.edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    older = shutil.copytree(folder, tmp_path / "older")
    models.edit_json(older / "config.json", rope_parameters=None, rope_theta=77.0)
    assert same_logits(folder, older) and not same_logits(folder, tiny)


def test_yarn_lengthens_the_context(folder):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
    models.edit_json(folder / "config.json", rope_parameters=yarn)
    assert Parts(folder).spec.context == 8192


def test_a_tied_head_may_be_present(tiny, folder):
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert same_logits(tiny, folder)


def test_projections_may_differ_in_format(folder, tmp_path):
    name = "model.layers.0.self_attn.k_proj.weight"
    edit_tensors(folder, lambda t: t.update({name: t[name].bfloat16()}))
    widened = shutil.copytree(folder, tmp_path / "widened")
    edit_tensors(widened, lambda t: t.update({name: t[name].float()}))
    assert same_logits(folder, widened)


def test_stray_files_and_a_byte_order_mark_are_ignored(tiny, folder):
    save_file({"model.norm.weight": torch.zeros(60)}, folder / "consolidated.safetensors")
    (folder / "model-old.safetensors").write_text("junk")
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    assert same_logits(tiny, folder)


def config(**changes):
    return lambda folder: models.edit_json(folder / "config.json", **changes)


def weights(content):
    return lambda folder: (folder / "model.safetensors").write_bytes(content)


DAMAGE = {
    "has no tensor model.norm.weight": lambda f: edit_tensors(f, lambda t: t.pop("model.norm.weight")),
    "has no tensor lm_head.weight": config(tie_word_embeddings=False),
    "is stored as I8": lambda f: edit_tensors(
        f, lambda t: t.update({"model.norm.weight": torch.ones(60).char()})
    ),
    "model.safetensors is truncated": lambda f: os.truncate(f / "model.safetensors", 100_000),
    "is truncated": weights(b""),
    "Git LFS pointer": weights(b"version https://git-lfs.github.com/spec/v1\n"),
    "damaged header": weights((2).to_bytes(8, "little") + b"[]"),
    "must be in the safetensors format": lambda f: (f / "model.safetensors").unlink(),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "config.json is not valid: .*hidden_size": config(hidden_size="wide"),
    "but config.json implies": config(intermediate_size=38),
    "num_experts_per_tok": config(num_experts_per_tok=9),
    "logits_scaling .* positive": config(logits_scaling=0),
    "rope_theta .* positive": config(rope_parameters={"rope_type": "default", "rope_theta": "1e4"}),
    "type llama": config(model_type="llama"),
    "quantised by hqq": config(quantization_config={"quant_method": "hqq"}),
    "quantised by MLX": config(quantization={"bits": 4}),
    "RoPE type spiral": config(rope_parameters={"rope_type": "spiral", "rope_theta": 1e4}),
    "activation mish": config(hidden_act="mish"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_before_serving(cause, folder):
    DAMAGE[cause](folder)
    with pytest.raises(ExpertdError, match=cause):
        Parts(folder)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(
        models.save(models.build("mixtral"), tmp_path, max_shard_size="100KB").glob("*.safetensors")
    )[1]
    shard.unlink()
    with pytest.raises(ExpertdError, match=shard.name):
        Checkpoint(tmp_path)


def test_the_fingerprint_follows_the_weights_and_not_the_path(tiny, folder, tmp_path):
    other = models.save(models.build("granitemoe", seed=1), tmp_path / "other")
    assert Checkpoint(tiny).fingerprint == Checkpoint(folder).fingerprint != Checkpoint(other).fingerprint


def test_a_model_is_a_folder_or_a_file_of_one(folder):
    assert hub.locate(str(folder)) == hub.locate(str(folder / "model.safetensors")) == folder
    with pytest.raises(ExpertdError, match="does not exist"):
        hub.locate(str(folder / "elsewhere"))
    with pytest.raises(ExpertdError, match="not part of a safetensors checkpoint"):
        hub.locate(str(folder / "tokenizer.json"))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ExpertdError, match="has no tokenizer"):
        hub.read_tokenizer_files(folder)
