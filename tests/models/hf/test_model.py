"""The transformers backend, in this process."""

import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from expertd.models.hf import transformers_private
from expertd.models.hf.activation import identify_function
from expertd.models.hf.meta_model import MetaModel
from expertd.models.hf.sequence_cache import CachedForward, SequenceCache
from expertd.models.hf.source import TransformersSource
from expertd.planner.requirements import requirements_of
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.engine.sequence import EngineRequest
from expertd.runtime.errors import ExpertdError, WorkerLost
from tests.support import hf, models
from tests.support.engines import bits, generate

FAMILIES = [
    *("deepseek_v4", "glm5_next", "inkling2_loop", "minimax_m3_vl", "glm_moe_dsa", "deepseek_v32"),
    *("lfm2_moe", "jamba", "aria", "ergo", "qwen3_vl_moe"),
    *(
        pytest.param(family, marks=pytest.mark.slow)
        for family in ("hy_v4", "inkling2", "gpt_oss", "nemotron_h", "ernie4_5_moe", "phimoe", "deepseek_v2")
    ),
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


def test_minimax_m3_is_served_without_its_vision_tower_in_the_one_variant_that_transformers_has(tmp_path):
    model = hf.build("minimax_m3_vl")
    models.rename_tensors(models.save(model, tmp_path), lambda name: name.removeprefix("language_model."))
    config = json.loads((tmp_path / "config.json").read_text())["text_config"] | {"model_type": "minimax_m3"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert hf.logit_error(model, tmp_path) <= 1e-4
    models.edit_json(tmp_path / "config.json", attention_output_gate=True)
    with pytest.raises(ExpertdError, match="with attention_output_gate True"):
        MetaModel(tmp_path)


def test_a_looped_layer_reports_the_experts_of_each_pass(tmp_path):
    model, prompt, calls = hf.build("inkling2_loop"), models.random_tokens(0, 40), []
    engine = hf.TransformersParts(models.save(model, tmp_path)).engine()
    for module in filter(transformers_private.is_experts_module, model.modules()):
        module.register_forward_pre_hook(
            lambda _, given: calls.append(given[1].gather(1, (-given[2]).argsort()))
        )
    model(input_ids=torch.tensor([prompt]))
    ((output,),) = generate(engine, [EngineRequest(prompt, 1, return_prompt_experts=True)])
    assert len(calls) == 8
    assert [route.experts for route in output.prompt_routes] == torch.cat(calls, 1).tolist()


@pytest.mark.parametrize("family", ["deepseek_v4", "inkling2_loop", "glm5_next", "minimax"])
def test_the_state_sizes_are_those_of_a_real_cache(family, tmp_path):
    model, cache = hf.build(family), SequenceCache()
    sizes = TransformersSource(models.save(model, tmp_path), has_weights=False).state_sizes()
    for tokens in (66, 194):  # compressed attention then has an incomplete group too
        CachedForward(model, "cpu")(models.random_tokens(0, tokens - cache.length), cache, 1)
        planned = tokens * sizes.full + sizes.window * sizes.windowed + sizes.recurrent
        assert cache.nbytes <= planned <= 1.03 * cache.nbytes


def test_stacked_and_sharded_experts_are_found(tmp_path):
    model = hf.build("lfm2_moe")
    models.save(model, tmp_path, save_original_format=False, max_shard_size="100KB")
    assert "experts.gate_up_proj" in (tmp_path / "model.safetensors.index.json").read_text()
    assert hf.logit_error(model, tmp_path) <= 1e-4


def test_a_model_that_also_takes_images_is_served_for_its_text(tmp_path):
    model = hf.build("qwen3_5_moe", transformers.AutoModelForImageTextToText)
    assert hf.logit_error(model, models.save(model, tmp_path)) <= 1e-4


def test_the_router_holds_all_but_the_experts_and_its_matrices_as_stored(tmp_path):
    model = hf.build("lfm2_moe").bfloat16()
    served = hf.TransformersParts(models.save(model, tmp_path))
    dense = {name: one for name, one in model.named_parameters() if ".experts." not in name}
    stored = sum(one.nbytes for name, one in dense.items() if one.ndim == 2 and ".gate." not in name)
    floats = sum(one.nbytes for one in served.model.module.state_dict().values())
    assert floats < stored / 10 and served.requirements.dense == stored + floats
    assert all(block.module.down_proj.is_meta for block in served.meta.blocks)
    assert hf.logit_error(hf.oracle_of(tmp_path), tmp_path) <= 1e-4

    head, x = served.model.module.lm_head.weight, torch.randn(3, 64)  # as a family's own code may use it
    assert torch.equal(head.T, model.lm_head.weight.float().T)
    assert torch.equal(torch.cat([head, x]), torch.cat([model.lm_head.weight.float(), x]))


def test_the_config_alone_gives_the_same_requirements(hybrid):
    implied, real = (
        requirements_of(TransformersSource(hybrid[1], has_weights=has), 512) for has in (False, True)
    )
    assert implied == real


def test_chunked_and_preempted_requests_match_transformers(hybrid):
    engine = hf.TransformersParts(hybrid[1], workers=2).engine(blocks=7, max_batch_tokens=12)
    answers = generate(engine, requests())
    assert engine.scheduler.preemptions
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


def test_experts_that_workers_cannot_compute_are_refused(tmp_path):
    hf.tiny_config("jetmoe").save_pretrained(tmp_path)
    with pytest.raises(ExpertdError, match="experts interface"):
        MetaModel(tmp_path)
    hf.tiny_config("deepseek_v4").save_pretrained(tmp_path)
    module = MetaModel(tmp_path).blocks[0].module
    module.act_fn = torch.nn.Mish()
    with pytest.raises(ExpertdError, match="another that workers lack"):
        identify_function(module, 24)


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
