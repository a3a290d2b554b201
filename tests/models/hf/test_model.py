"""The transformers backend, in this process."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from expertd.models.hf.meta_model import MetaModel
from expertd.models.hf.source import TransformersSource
from expertd.planner.requirements import requirements_of
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.engine.sequence import EngineRequest
from expertd.runtime.errors import ExpertdError, WorkerLost
from tests.support import hf, models
from tests.support.engines import bits, generate

FAMILIES = [
    *("qwen3_next", "qwen3_5_moe", "lfm2_moe", "granitemoehybrid", "jamba", "nemotron_h"),
    *("aria", "ergo", "ernie4_5_moe", "phimoe", "minimax_m2", "deepseek_v2", "qwen3_vl_moe"),
]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    model = hf.build("granitemoehybrid")
    return model, models.save(model, tmp_path_factory.mktemp("hybrid"))


def requests():
    return [
        EngineRequest(
            models.random_tokens(0, 30 + n), 20, temperature=1.0, seed=n, logprobs=1, score_prompt=n == 1
        )
        for n in range(3)
    ]


def assert_like_transformers(model, asked, answers):
    for request, outputs in zip(asked, answers, strict=True):
        tokens = request.prompt + [output.token for output in outputs]
        scores = [*outputs[0].prompt_scores, *(output.score for output in outputs)]
        assert len(scores) == 20 + request.score_prompt * (len(request.prompt) - 1)
        expected = models.oracle_logits(model, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose([s.logprob for s in scores], expected[-len(scores) :], rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_in_prefill_and_cached_decode(family, tmp_path):
    model = hf.build(family)
    assert hf.logit_error(model, models.save(model, tmp_path)) <= 1e-4


def test_stacked_and_sharded_experts_are_found(tmp_path):
    model = hf.build("lfm2_moe")
    models.save(model, tmp_path, save_original_format=False, max_shard_size="100KB")
    assert "experts.gate_up_proj" in (tmp_path / "model.safetensors.index.json").read_text()
    assert hf.logit_error(model, tmp_path) <= 1e-4


def test_a_model_that_also_takes_images_is_served_for_its_text(tmp_path):
    model = hf.build("qwen3_5_moe", transformers.AutoModelForImageTextToText)
    assert hf.logit_error(model, models.save(model, tmp_path)) <= 1e-4


def test_the_router_holds_all_but_the_experts(hybrid):
    model, folder = hybrid
    served = hf.TransformersParts(folder)
    experts = sum(weights.nbytes for name, weights in model.named_parameters() if ".experts." in name)
    held = sum(weights.nbytes for weights in served.model.module.parameters())
    assert experts and held == 4 * model.num_parameters() - experts == served.requirements.dense
    assert all(block.module.down_proj.is_meta for block in served.meta.blocks)


def test_the_config_alone_gives_the_same_requirements(hybrid):
    implied, real = (
        requirements_of(TransformersSource(hybrid[1], has_weights=has), 512) for has in (False, True)
    )
    assert implied == real


def test_chunked_and_preempted_requests_match_transformers(hybrid):
    engine = hf.TransformersParts(hybrid[1], workers=2).engine(blocks=7, max_batch_tokens=12)
    answers = generate(engine, requests())
    assert engine.scheduler.preemptions and not any(outputs[0].cached_tokens for outputs in answers)
    assert_like_transformers(hybrid[0], requests(), answers)


def test_a_step_that_loses_a_worker_half_way_is_repeated_on_a_sound_cache(hybrid, monkeypatch):
    served = hf.TransformersParts(hybrid[1])
    calls, submit = itertools.count(), Dispatcher.submit

    def failing(*arguments):
        if next(calls) in (10, 71, 150):
            raise WorkerLost("it was lost")
        return submit(*arguments)

    monkeypatch.setattr(Dispatcher, "submit", failing)
    assert_like_transformers(hybrid[0], requests(), generate(served.engine(max_batch_tokens=24), requests()))
    assert next(calls) > 150


def test_a_request_has_the_same_bits_alone_and_among_others_if_its_prompt_is_not_cut(hybrid):
    served = hf.TransformersParts(hybrid[1])
    (alone,), among = generate(served.engine(), requests()[1:2]), generate(served.engine(), requests())
    assert bits(alone) == bits(among[1])


@pytest.mark.parametrize(("family", "reason"), [("gpt_oss", "clamped"), ("jetmoe", "experts interface")])
def test_experts_that_workers_cannot_compute_are_refused(family, reason, tmp_path):
    hf.tiny_config(family).save_pretrained(tmp_path)
    with pytest.raises(ExpertdError, match=reason):
        MetaModel(tmp_path)


@pytest.mark.parametrize("name", ["experts.3.w1.weight", "experts.7.w2.weight", "embedding_norm.weight"])
@pytest.mark.parametrize("damage", ["missing", "misshapen"])
def test_a_damaged_checkpoint_is_refused(name, damage, tmp_path):
    path = models.save(hf.build("lfm2_moe"), tmp_path) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    key = next(key for key in tensors if key.endswith(name))
    removed = tensors.pop(key)
    save_file(tensors | ({key: torch.cat([removed] * 2)} if damage == "misshapen" else {}), path)
    with pytest.raises(ExpertdError, match=name.partition(".")[0]):
        hf.TransformersParts(tmp_path)
