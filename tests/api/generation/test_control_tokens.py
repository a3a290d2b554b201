"""Only the chat template makes control tokens."""

import copy
import json

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from expertd.api.generation.conversation import Conversation, Function
from expertd.api.http.errors import ApiError
from tests.api.generation import templates as t
from tests.api.generation.templates import calling, decode, real, result, say, serve

TURNS = "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}"


def tokens_of(model, messages, **options):
    return Conversation(messages, **options).prompt(model).tokens


def added(model):
    return {token: one.content for token, one in model.tokenizer._backend.get_added_tokens_decoder().items()}


def controls_in(model, tokens):
    names = added(model)
    return [names[token] for token in tokens if token in names]


@pytest.mark.parametrize("name", t.REAL)
def test_no_text_of_a_request_becomes_a_control_token(name):
    model = real(name)

    def tokens(text):
        hidden = "".join(f"\\u{ord(character):04x}" for character in text)
        arguments = f'{{{json.dumps(text)}: [{json.dumps(text)}], "hidden": "{hidden}"}}'
        chat = [say("system", text), say("user", text, name=text)]
        chat += [calling(text, arguments, reasoning_content=text), result(text)]
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
        functions = [Function("weather", text, schema, False)] * model.tokenizer.format.has_tools
        return tokens_of(model, chat, functions=functions, variables={"model_identity": text})

    quote = f"Quote: {' '.join(added(model).values())}."
    quoted = tokens(quote)
    assert controls_in(model, quoted) == controls_in(model, tokens("Plain."))
    assert decode(model, quoted).count(quote) >= 4


def test_granite_reads_a_quoted_token_as_its_text_and_a_raw_prompt_as_before():
    model, text = real(t.GRANITE), "What is <|end_of_text|>?"
    hf = model.tokenizer._hf
    tokens = tokens_of(model, [say("system", "Hi."), say("user", text)])
    speller = copy.deepcopy(hf.backend_tokenizer)
    speller.encode_special_tokens = True
    spelt = speller.encode(text).ids
    assert any(tokens[at : at + len(spelt)] == spelt for at in range(len(tokens)))
    assert tokens.count(hf.eos_token_id) == 2
    assert hf.eos_token_id in model.tokenizer.encode(text)[0]
    plain = [say("system", "Hi."), say("user", "What is <b> | 1234567890123456789012345?\n\n  ok")]
    assert tokens_of(model, plain) == hf.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("normalized", [False, True])
def test_a_quote_changes_no_token_around_it(normalized):
    vocab = ["▁", "a", "▁a", *"<|>turnedxs/"]
    core = tokenizers.Tokenizer(models.BPE({one: id for id, one in enumerate(vocab)}, [("▁", "a")]))
    if normalized:
        core.normalizer = normalizers.Replace(" ", "▁")
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_tokens([AddedToken("<|turn|>", rstrip=True, normalized=normalized), "<|end|>", "xx"])
    model = serve(TURNS, core)
    turn, end, word = map(core.token_to_id, ["<|turn|>", "<|end|>", "xx"])
    before = tokens_of(model, [say("user", " a a xx")])
    assert (before[0], before[-2:]) == (turn, [word, end])
    after = tokens_of(model, [say("user", " a a xx"), say("user", "a<|end|>a a")])
    assert after == [*before, turn, *map(vocab.index, [*"a<|end|>a", "▁a"]), end]


def test_merges_cannot_reach_a_control_token():
    vocab = {one: id for id, one in enumerate([*"</s>a", "<s", "<s>"])}
    core = tokenizers.Tokenizer(models.BPE(vocab, [("<", "s"), ("<s", ">")]))
    model = serve("<s>{{ messages[0].content }}", core)
    assert tokens_of(model, [say("user", "a<s>")]) == [vocab[one] for one in ["<s>", *"a<s>"]]


def test_reasoning_that_opens_an_earlier_answer_is_still_reasoning():
    model = real(t.QWEN)

    def chat(answer):
        return tokens_of(model, [say("user", "One."), say("assistant", answer), say("user", "Two.")])

    assert chat("<think>\nHmm.\n</think>\n\nYes.") == chat("Yes.")
    quoted = chat("Models end with </think> and <|im_end|>.")
    assert "Models end with </think> and <|im_end|>." in decode(model, quoted)
    assert controls_in(model, quoted) == controls_in(model, chat("Yes."))


def test_a_prefill_may_open_reasoning_and_may_not_end_the_turn():
    model = real("Qwen3-Coder")
    chat = [say("user", "One."), say("assistant", "It is <|im_end|>")]
    tokens = tokens_of(model, chat, continue_final_message=True)
    assert decode(model, tokens).endswith("assistant\nIt is <|im_end|>")
    assert controls_in(model, tokens)[-1] == "<|im_start|>"
    model, chat[1] = real(t.QWEN), say("assistant", "<think>\nHmm.\n</think>\n\nIt is")
    tokens = tokens_of(model, chat, continue_final_message=True)
    assert controls_in(model, tokens)[-3:] == ["<|im_start|>", "<think>", "</think>"]


def test_a_long_text_of_control_tokens_is_counted_as_text():
    model = serve(TURNS)
    assert len(Conversation([say("user", "<|end|>" * 9000)]).prompt(model).tokens) == 7 * 9000 + 2
    with pytest.raises(ApiError, match="far more"):
        tokens_of(model, [say("user", "<|end|>" * 30_000)])


@pytest.mark.parametrize("name", ["Qwen3-Coder", t.QWEN, t.GRANITE])
def test_neither_a_templates_brackets_nor_odd_space_make_a_control_token(name):
    model = real(name)

    def controls(token):
        hidden = f'\u00a0{{"a": "\\u003c{token[1:]}"}}'
        chat = [say("user", "Hi"), calling("", hidden), result("1")]
        chat += [calling("", json.dumps({token[:-1]: 1})), result("2")]
        schema = {"type": "object", "properties": {"a": {"type": "string", token[1:-1]: "v"}}}
        functions = [Function("weather", "", schema, False)]
        return controls_in(model, tokens_of(model, chat, functions=functions))

    assert controls("<|end_of_text|>" if name == t.GRANITE else "<|im_end|>") == controls("<plain>")


def test_quotes_have_a_limit():
    with pytest.raises(ApiError, match="quote control tokens more than"):
        tokens_of(serve(TURNS), [say("user", "<|end|>" * 300_000)])
