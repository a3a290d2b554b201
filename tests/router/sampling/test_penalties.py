"""min_p, biases and penalties, and what the router accepts of them."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from expertd.router.engine.sequence import EngineRequest, FinishReason
from expertd.router.sampling.grammars import MAX_GRAMMAR_BYTES
from expertd.router.sampling.penalties import Penalties
from expertd_kernels.reference import ReferenceKernels
from tests.router.asking import asked
from tests.support import hf, models
from tests.support.engines import Parts, bits, generate

PROMPT = models.random_tokens(0, 30)
ALL = {
    "logit_bias": dict.fromkeys(range(3, 12), 4.0) | {7: -100},
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.8,
}


@pytest.fixture(scope="module")
def parts(tiny):
    return Parts(tiny)


def expected_tokens(model, count, **fields):
    """Greedy, by transformers' processor and OpenAI's formula."""
    tokens = list(PROMPT)
    repetition = RepetitionPenaltyLogitsProcessor(fields.get("repetition_penalty", 1.0))
    for _ in range(count):
        logits = models.oracle_logits(model, tokens)[-1]
        for token, bias in fields.get("logit_bias", {}).items():
            logits[token] += bias
        logits = repetition(torch.tensor([tokens]), logits[None])[0]
        for token, times in Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= times * fields.get("frequency_penalty", 0) + fields.get("presence_penalty", 0)
        tokens.append(int(logits.argmax()))
    return tokens[len(PROMPT) :]


def assert_steered_but_scored_as_the_model_would(engine, model, folder, fields):
    requests = [
        asked(folder, prompt=PROMPT, max_tokens=30, ignore_eos=True, logprobs=0, **some)
        for some in ({}, fields)
    ]
    plain, steered = generate(engine, requests)
    tokens = [output.token for output in steered]
    assert tokens == expected_tokens(model, 30, **fields)
    assert tokens != [output.token for output in plain] == expected_tokens(model, 30)
    own = models.oracle_logits(model, PROMPT + tokens)[-31:-1].log_softmax(1)[range(30), tokens]
    np.testing.assert_allclose([output.score.logprob for output in steered], own, atol=1e-4)


@pytest.mark.parametrize("name", ALL)
def test_each_steers_as_its_oracle_does(parts, tiny, name):
    model = models.build("granitemoe")
    assert_steered_but_scored_as_the_model_would(parts.engine(), model, tiny, {name: ALL[name]})


def test_all_at_once_on_torch_logits(tiny):
    engine = Parts(tiny, ReferenceKernels()).engine()
    assert_steered_but_scored_as_the_model_would(engine, models.build("granitemoe"), tiny, ALL)


def test_all_at_once_through_transformers(tiny):
    engine = hf.TransformersParts(tiny).engine()
    assert_steered_but_scored_as_the_model_would(engine, models.build("granitemoe"), tiny, ALL)


def test_only_repetition_counts_the_prompt():
    logits = np.float32([4, -4, 4, 4, 4])
    Penalties(repetition=2, frequency=0.25, presence=1).apply(logits, [0, 1, 1, 2, 2, 2, 3], prompt_length=4)
    assert logits.tolist() == [2, -8, 0.5, 0.75, 4]


def test_min_p_keeps_the_tokens_that_transformers_does(parts, tiny):
    logits = models.oracle_logits(models.build("granitemoe"), PROMPT)[-1:] / 1.5
    kept = set(MinPLogitsWarper(0.5)(None, logits)[0].isfinite().nonzero()[:, 0].tolist())
    request = asked(tiny, prompt=PROMPT, max_tokens=1, temperature=1.5, min_p=0.5)
    answers = generate(parts.engine(), [replace(request, seed=seed) for seed in range(400)])
    assert len(kept) > 1 and {output.token for (output,) in answers} == kept


def test_preemption_and_resuming_change_no_bit(parts, tiny):
    request = asked(tiny, prompt=PROMPT, max_tokens=30, ignore_eos=True, temperature=0.7, min_p=0.05, **ALL)
    alone = bits(generate(parts.engine(), [request])[0])
    resumed = replace(request, generated=tuple(token for token, *_ in alone[:9]))
    engine = parts.engine(blocks=5, max_batch_tokens=9)
    assert list(map(bits, generate(engine, [request, request, resumed]))) == [alone, alone, alone[9:]]
    assert engine.scheduler.preemptions


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 5e-324, 1, 1.7e308])
@pytest.mark.parametrize("repetition", [5e-324, 1.7e308])
def test_extreme_values_still_give_tokens(parts, tiny, repetition, temperature):
    fields = ALL | {"repetition_penalty": repetition, "frequency_penalty": -2, "top_p": 0.5, "min_p": 1}
    prompt = range(models.VOCAB)
    request = asked(tiny, prompt=prompt, max_tokens=3, ignore_eos=True, temperature=temperature, **fields)
    assert generate(parts.engine(), [request])[0][-1].finish is FinishReason.LENGTH


def test_neutral_values_leave_a_plain_request(tiny):
    assert asked(tiny, prompt=[5], max_tokens=1, ignore_eos=True, repetition_penalty=1) == EngineRequest(
        [5], 1
    )


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("min_p", [-0.1, 1.1, math.nan]),
        ("presence_penalty", [-2.1, 2.1, math.nan]),
        ("frequency_penalty", [-2.1, math.inf, math.nan]),
        ("repetition_penalty", [0, -1, math.inf, math.nan]),
        ("logit_bias", [{models.VOCAB: 1}, {5: 101}, {5: -math.inf}, {5: math.nan}]),
        ("grammar", [" " * (MAX_GRAMMAR_BYTES + 1)]),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(tiny, name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            asked(tiny, prompt=[5], **{name: value})
