"""The HTTP routes, through the official client."""

import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import models

EXACTLY = {"ignore_eos": True, "return_token_ids": True}


def chat(server, content, **options):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return server.openai.chat.completions.create(
        model=server.model, messages=messages, **{"temperature": 0} | options
    )


def complete(server, prompt, **options):
    return server.openai.completions.create(model=server.model, prompt=prompt, **{"temperature": 0} | options)


@pytest.mark.parametrize(
    ("prompt", "options", "text", "reason", "tokens"),
    [
        ("<stop>", {}, "ok END! more", "stop", 5),
        ("<stop>", {"stop": "END"}, "ok ", "stop", 3),
        ("<stop>", {"stop": ["ENDS", "mo"]}, "ok END! ", "stop", 4),
        ("<stop>", {"stop": "END", "max_tokens": 2}, "ok EN", "length", 2),
        ("<stop>", {"max_tokens": 0}, "", "length", 0),
        ("<stop>", {"max_tokens": 10**30}, "ok END! more", "stop", 5),
        ("<fox>", {}, "🦊語a\u2028b", "stop", 9),
        ("<fox>", {"max_tokens": 5}, "🦊\ufffd", "length", 5),
        ("<turn>", {}, "over", "stop", 2),
        ("<turn>", {"max_tokens": 2, "extra_body": {"ignore_eos": True}}, "over", "length", 2),
    ],
)
def test_both_routes_give_the_same_text_streamed_and_not(scripted, prompt, options, text, reason, tokens):
    streamed = options | {"stream": True, "stream_options": {"include_usage": True}}
    for create, whole, part in [
        (chat, lambda choice: choice.message.content, lambda choice: choice.delta.content),
        (complete, lambda choice: choice.text, lambda choice: choice.text),
    ]:
        answer = create(scripted, prompt, **options)
        assert (whole(answer.choices[0]), answer.choices[0].finish_reason) == (text, reason)
        assert (
            answer.usage.completion_tokens == answer.usage.total_tokens - answer.usage.prompt_tokens == tokens
        )
        *chunks, last = create(scripted, prompt, **streamed)
        assert "".join(part(chunk.choices[0]) for chunk in chunks) == text
        assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]
        assert (last.choices, last.usage) == ([], answer.usage)
        assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)


def test_answers_fit_the_official_types(scripted):
    options = {"logprobs": True, "top_logprobs": 2}
    for answer in [chat(scripted, "<fox>", **options), *chat(scripted, "<fox>", stream=True, **options)]:
        assert type(answer).model_validate(answer.to_dict(), strict=True) == answer
    assert [model.id for model in scripted.openai.models.list()] == [scripted.model]
    assert scripted.openai.models.retrieve(scripted.model).max_model_len == 4096


def test_a_stream_is_ascii_and_ends_with_done(scripted):
    response = scripted.http.post(
        "/v1/completions", json={"prompt": "<fox>", "temperature": 0, "stream": True}
    )
    assert response.headers["content-type"] == "text/event-stream"
    assert response.content.isascii() and response.text.endswith("\n\ndata: [DONE]\n\n")


def test_all_text_of_all_parts_and_roles_reaches_the_prompt(scripted):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    earlier = chat(scripted, "<turn>").choices[0].message
    messages = [{"role": "developer", "content": "be"}, earlier, {"role": "user", "content": parts}]
    options = {"temperature": 1, "seed": 1, "max_tokens": 20, "extra_body": EXACTLY}
    answer = chat(scripted, messages, **options)
    expected = complete(scripted, "[system]be[assistant]over[user]one\ntwo", **options)
    assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
    assert answer.choices[0].token_ids == expected.choices[0].token_ids


def test_null_means_unset_and_ignored_fields_are_accepted(scripted):
    names = "model max_tokens top_p top_k seed n stop stream stream_options logprobs top_logprobs tools"
    body = {"messages": [{"role": "user", "content": "<turn>", "name": None}], "temperature": 0}
    body |= {"user": "u", "store": False, "metadata": {"a": "b"}, "frequency_penalty": 0.0}
    response = scripted.http.post("/v1/chat/completions", json=body | dict.fromkeys(names.split()))
    assert response.json()["choices"][0]["message"]["content"] == "over"


def test_max_completion_tokens_wins(scripted):
    answer = chat(scripted, "<stop>", max_completion_tokens=1, max_tokens=3)
    assert answer.choices[0].message.content == "ok E"


def test_without_max_tokens_an_answer_ends_with_the_context(scripted):
    answer = complete(scripted, [5] * 4090, extra_body=EXACTLY)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (4096, "length")


def test_seeds_repeat_and_samples_differ(scripted):
    def sample(**options):
        answer = complete(scripted, "hello", temperature=1, max_tokens=20, extra_body=EXACTLY, **options)
        return [tuple(choice.token_ids) for choice in answer.choices]

    assert sample(seed=0) == sample(seed=0) == sample(seed=0, n=3)[:1]
    assert len({*sample(seed=0, n=3), *sample(seed=-5), *sample(), *sample()}) == 6
    assert sample(seed=1, top_p=0) == sample(seed=2, top_p=0)


def test_three_streamed_choices_equal_the_unstreamed_ones(scripted):
    options = {"n": 3, "temperature": 1, "seed": 4, "max_tokens": 30, "extra_body": EXACTLY}
    parts = [choice for chunk in chat(scripted, "hello", stream=True, **options) for choice in chunk.choices]
    for choice in chat(scripted, "hello", **options).choices:
        own = [part for part in parts if part.index == choice.index]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
        assert "".join(part.delta.content for part in own) == choice.message.content


def test_a_batch_of_prompts_gives_what_each_gives_alone(scripted):
    texts = ["<turn>", "hello", "<fox>"]
    alone = [complete(scripted, text, max_tokens=9, echo=True).choices[0].text for text in texts]
    assert [text.startswith(prompt) for text, prompt in zip(alone, texts, strict=True)] == [True] * 3
    for prompts in (texts, [models.tokenizer().encode(text) for text in texts]):
        answer = complete(scripted, prompts, max_tokens=9, echo=True, n=2)
        assert [(c.index, c.text) for c in answer.choices] == [(n, alone[n // 2]) for n in range(6)]
        assert answer.usage.prompt_tokens == 7


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_each_token_before_any_filter(scripted, max_tokens):
    options = {"echo": True, "logprobs": 2, "max_tokens": max_tokens}
    prompt = "the quick brown fox " * 5
    choice = complete(scripted, prompt, temperature=0.3, extra_body={"top_k": 1}, **options).choices[0]
    scores = choice.logprobs
    assert scores == complete(scripted, prompt, **options).choices[0].logprobs
    assert "".join(scores.tokens[:100]) == prompt
    assert scores.text_offset == list(range(100 + max_tokens))
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    for token, logprob, top in list(
        zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
    )[1:]:
        assert -math.inf < logprob < 0 and top[token] == logprob and len(top) in (2, 3)


def test_a_prompt_of_one_token_can_be_echoed(scripted):
    choice = complete(scripted, "a", echo=True, logprobs=0, max_tokens=0).choices[0]
    assert (choice.text, choice.logprobs.token_logprobs) == ("a", [None])


def test_chat_logprobs_carry_the_bytes_of_a_split_character(scripted):
    entries = chat(scripted, "<fox>", logprobs=True, top_logprobs=3, max_tokens=7).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "🦊語"
    assert entries[0].token == "bytes:\\xf0"
    assert all(
        len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries
    )


def test_a_request_that_meets_nan_fails_alone(scripted):
    def healthy():
        return scripted.sdk.complete("hello", seed=1, max_tokens=300, logprobs=0, ignore_eos=True).choices

    with ThreadPoolExecutor() as threads:
        beside = threads.submit(healthy)
        while not beside.done():
            with pytest.raises(openai.InternalServerError, match="not finite"):
                complete(scripted, [5, models.POISON, 6], max_tokens=3)
    assert beside.result() == healthy()


def test_penalties_and_biases_reach_the_sampler(scripted):
    def tokens(**options):
        body = {"prompt": "hello", "temperature": 0, "max_tokens": 40, "seed": 1} | EXACTLY | options
        return scripted.http.post("/v1/completions", json=body).json()["choices"][0]["token_ids"]

    assert tokens(logit_bias={"7": 100}) == [7] * 40
    assert tokens(temperature=1, min_p=1) == tokens() != tokens(temperature=1)
    for penalty in ({"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 50}):
        assert len(set(tokens(**penalty))) > len(set(tokens()))


def test_each_token_comes_with_its_experts(scripted):
    options = {"max_tokens": 4, "extra_body": EXACTLY | {"return_experts": True}}
    choice = complete(scripted, "hello", echo=True, **options).choices[0]
    assert [[len(set(ids)) for ids in token] for token in choice.experts] == [[3, 3]] * 4
    assert (len(choice.prompt_experts), choice.prompt_experts[-1]) == (5, choice.experts[0])
    chunks = complete(scripted, "hello", stream=True, **options)
    assert [token for chunk in chunks for token in chunk.choices[0].experts] == choice.experts
