import itertools
import json
import re
import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest

from expertd.router.engine.core import RequestStream
from expertd.router.engine.sequence import EngineRequest, FinishReason
from expertd.router.sampling.constraint import GrammarError
from expertd.router.sampling.grammars import Grammars
from expertd.runtime.errors import WorkerLost
from expertd.weights.hub import read_tokenizer_files
from tests.router.asking import asked
from tests.support import hf, models
from tests.support.engines import Parts, bits, generate

WORDS = models.tokenizer()
ENDS = {models.END, models.SECOND_END}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 20, "語"]}},
    "required": ["name", "size"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
JSON = f"start: %json {json.dumps(SCHEMA)}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def parts(folder):
    return Parts(folder)


@pytest.fixture(scope="module")
def requests(folder):
    fields = {"grammar": JSON, "max_tokens": 90, "temperature": 5, "logprobs": 1}
    return [asked(folder, prompt=models.random_tokens(n, 5 + n), seed=n, **fields) for n in range(12)]


@pytest.fixture(scope="module")
def alone(parts, requests):
    return [bits(generate(parts.engine(), [request])[0]) for request in requests]


def assert_fits_the_schema(answer):
    *tokens, end = (token for token, *_ in answer)
    value = json.loads(WORDS.decode(tokens))
    assert list(value) == ["name", "size"] and len(value["name"]) <= 6 and value["size"] in (1, 20, "語")
    assert max(tokens) < len(WORDS) < models.VOCAB
    assert end in ENDS and answer[-1][-1] is FinishReason.STOP


def test_answers_fit_the_schema_and_stop(alone):
    for answer in alone:
        assert_fits_the_schema(answer)


def test_through_transformers(folder, requests):
    assert_fits_the_schema(bits(generate(hf.TransformersParts(folder).engine(), requests[:1])[0]))


def test_samples_of_one_grammar_share_its_compilation(requests):
    assert requests[0].grammar is requests[1].grammar


def test_preemption_changes_no_bit(parts, requests, alone):
    engine = parts.engine(blocks=8, max_batch_tokens=9)
    assert list(map(bits, generate(engine, requests))) == alone
    assert engine.scheduler.preemptions


def test_a_step_repeated_after_its_masks_were_applied_changes_no_bit(parts, requests, alone, monkeypatch):
    def failing(*arguments):
        if next(calls) % 3 == 0:
            raise WorkerLost
        return sample(*arguments)

    calls, sample = itertools.count(), parts.kernels.sample
    monkeypatch.setattr(parts.kernels, "sample", failing)
    assert list(map(bits, generate(parts.engine(), requests))) == alone


def test_it_resumes_from_any_token(parts, requests, alone):
    tokens = tuple(token for token, *_ in alone[0])
    resumed = [replace(requests[0], generated=tokens[:count]) for count in range(len(tokens))]
    assert list(map(bits, generate(parts.engine(), resumed))) == [alone[0][n:] for n in range(len(tokens))]


def test_neither_a_bias_nor_ignore_eos_gets_past_a_grammar(parts, folder):
    (fox,), bias = WORDS.encode("<fox>"), {50: 100, models.END: -100, models.SECOND_END: -90}
    request = asked(folder, prompt=[5], grammar=f'start: <[{fox}]> "x"', logit_bias=bias, ignore_eos=True)
    (outputs,) = generate(parts.engine(), [request])
    assert [output.token for output in outputs] == [fox, *WORDS.encode("x"), models.SECOND_END]
    assert outputs[-1].finish is FinishReason.STOP


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ("start: missing", 'unknown name: "missing"'),
        ('start: %json {"type": "text"}', "Invalid type: text"),
        ("start: start", "no text satisfies it"),
        ("start: " + "(" * 5000 + '"a"' + ")" * 5000, "too deeply nested"),
    ],
    ids=["name", "schema", "empty", "nested"],
)
def test_a_bad_grammar_is_invalid(parts, folder, grammar, reason):
    engine = parts.engine()
    ((output,),) = generate(engine, [asked(folder, prompt=[5], grammar=grammar)])
    assert output.finish is FinishReason.INVALID and reason in output.error and len(output.error) < 200
    assert engine.idle and not engine.open


def test_a_long_chain_of_rules_does_not_overflow_the_stack(parts, folder):
    grammar = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(10_000)) + 'r10000: "x"'
    (outputs,) = generate(parts.engine(), [asked(folder, prompt=[5], grammar=grammar)])
    assert [outputs[0].token] == WORDS.encode("x")


def test_a_matcher_that_fails_takes_only_its_own_request(parts, requests, alone):
    astray = replace(requests[0], generated=tuple(WORDS.encode("[")))
    (failed,), healthy = generate(parts.engine(), [astray, requests[1]])
    assert failed.finish is FinishReason.INVALID and "doesn't satisfy the grammar" in failed.error
    assert bits(healthy) == alone[1]


def test_a_mask_does_not_hide_logits_that_are_not_finite(parts, requests):
    ((output,),) = generate(parts.engine(), [replace(requests[0], prompt=[models.POISON])])
    assert output.finish is FinishReason.FAILED and "not finite" in output.error


def test_while_a_grammar_compiles_others_go_on_and_it_can_be_cancelled(parts, requests):
    engine, client, slow = parts.engine(), RequestStream(), Future()
    for id in (0, 1):
        engine.start(client, id, replace(requests[0], grammar=slow))
    engine.start(client, 2, EngineRequest([5], max_tokens=1))
    engine.cancel(client, 0)
    engine.step()
    assert [output.id for output in client.outputs.get_nowait()] == [2]
    assert engine.idle and engine.open == 1

    slow.set_result(requests[0].grammar.result())
    assert not engine.idle
    engine.step()
    assert [output.id for output in client.outputs.get_nowait()] == [1]


def test_a_token_that_only_the_tokenizers_config_lists_can_be_named(folder):
    listed = {"added_tokens_decoder": {str(len(WORDS)): {"content": "<call>", "special": True}}}
    files = read_tokenizer_files(folder) | {"tokenizer_config.json": json.dumps(listed).encode()}
    assert Grammars(files, ENDS).compile("start: <call>").result().validate_tokens([len(WORDS)]) == 1


def test_a_model_that_cannot_follow_a_grammar_says_what_it_lacks(folder):
    for grammars, reason in [
        (Grammars({"tokenizer.model": b""}, ENDS), "no tokenizer.json"),
        (Grammars(read_tokenizer_files(folder), ()), "no end token"),
    ]:
        with pytest.raises(GrammarError, match=re.escape(reason)):
            grammars.compile(JSON).result()


@pytest.mark.parametrize("failing", ["LLMatcher", "the first thread", "the second thread"])
def test_a_failure_in_compiling_settles_the_grammar_and_is_not_kept(folder, monkeypatch, failing):
    def fail(*_, **__):
        raise MemoryError

    def start(thread, start=threading.Thread.start):
        name = "grammar" if failing == "the first thread" else "compiler"
        return fail() if thread.name == name else start(thread)

    grammars = Grammars(read_tokenizer_files(folder), ENDS)
    with monkeypatch.context() as patch:
        if failing == "LLMatcher":
            patch.setattr("expertd.router.sampling.grammars.LLMatcher", fail)
        else:
            patch.setattr(threading.Thread, "start", start)
        for _ in range(3):  # more than compile at once
            with pytest.raises(GrammarError, match="cannot be compiled: MemoryError"):
                grammars.compile(JSON).result(60)
    assert not grammars.compile(JSON).result(60).is_error()
    assert grammars.compile(JSON) is grammars.compile(JSON)
