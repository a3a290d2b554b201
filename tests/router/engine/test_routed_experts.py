"""The experts that each token chose."""

from dataclasses import replace

import pytest
import torch

from expertd.router.codec import encode_output
from expertd.router.engine.routed_experts import Route
from expertd.router.engine.sequence import EngineRequest
from expertd_kernels.reference import ReferenceKernels
from tests.router.asking import asked
from tests.support import hf, models
from tests.support.engines import Parts, generate

REQUESTS = [
    EngineRequest(
        models.random_tokens(0, 20 + 5 * n),  # they share a prefix
        max_tokens=20,
        temperature=1.0,
        seed=n,
        score_prompt=n == 3,
        return_experts=n != 0 and n != 2,
        return_prompt_experts=n >= 2,
    )
    for n in range(5)
]


def expected_routes(model, tokens):
    layers = model(torch.tensor([tokens]), output_router_logits=True).router_logits
    best = torch.cat([logits.topk(3).indices for logits in layers], dim=1)
    return [Route(experts, [3] * len(layers)) for experts in best.tolist()]


def assert_like_transformers(model, answers):
    for request, outputs in zip(REQUESTS, answers, strict=True):
        expected = expected_routes(model, request.prompt + [output.token for output in outputs])
        length = len(request.prompt)
        routes = expected[length - 1 : -1] if request.return_experts else [None] * 20
        assert [output.route for output in outputs] == routes
        assert list(outputs[0].prompt_routes) == expected[:length] * request.return_prompt_experts
        assert not any(output.prompt_routes for output in outputs[1:])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its first layer is dense."""
    model = models.build("qwen3_moe")
    return model, models.save(model, tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize("served", [Parts, hf.TransformersParts])
def test_routes_survive_chunking_and_preemption(qwen, served):
    engine = served(qwen[1]).engine(blocks=6, max_batch_tokens=7)
    assert_like_transformers(qwen[0], generate(engine, REQUESTS))
    assert engine.scheduler.preemptions


def test_a_warm_prefix_cache_is_passed_over_only_for_prompt_routes(qwen):
    engine = Parts(qwen[1]).engine()
    generate(engine, REQUESTS)
    answers = generate(engine, REQUESTS)
    assert_like_transformers(qwen[0], answers)
    assert [outputs[0].cached_tokens for outputs in answers] == [16, 16, 0, 0, 0]


def test_on_torch_arrays(qwen):
    assert_like_transformers(qwen[0], generate(Parts(qwen[1], ReferenceKernels()).engine(), REQUESTS))


def test_a_model_that_transformers_feeds_a_token_at_a_time(tmp_path):
    model = hf.build("jamba")
    engine = hf.TransformersParts(models.save(model, tmp_path)).engine(max_batch_tokens=7)
    ((output,),) = generate(engine, [replace(REQUESTS[2], max_tokens=1)])
    layers = model(torch.tensor([REQUESTS[2].prompt]), output_router_logits=True).router_logits
    best = torch.cat([logits.topk(model.config.num_experts_per_tok).indices for logits in layers], dim=1)
    assert [route.experts for route in output.prompt_routes] == best.tolist()


def test_a_prompt_is_routed_even_if_no_token_is_wanted(qwen):
    request = asked(qwen[1], prompt=[5, 6], max_tokens=0, return_experts=True, return_prompt_experts=True)
    ((output,),) = generate(Parts(qwen[1]).engine(), [request])
    message = encode_output(output)
    routes = [Route(list(route.experts), list(route.counts)) for route in message.prompt_routes]
    assert routes == expected_routes(qwen[0], [5, 6])
    assert not message.HasField("route")
