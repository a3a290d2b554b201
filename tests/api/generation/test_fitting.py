"""Chats that a family's real template would refuse, or render only in part."""

import copy

import pytest

from expertd.api.generation.conversation import Conversation, Function
from expertd.api.http.errors import ApiError
from expertd.api.parsers import Content, OutputSpec
from tests.api.generation import templates as t
from tests.api.generation.templates import calling, prompt_text, real, result, say, serve
from tests.support.formats import FAMILIES, NOW, Vocabulary

WEATHER = Function("weather", "Today's weather", {"type": "object", "properties": {"city": {}}}, False)
ASK = say("user", "Question.")


def in_order(text, *parts):
    places = [text.find(part) for part in parts]
    return min(places) >= 0 and places == sorted(places)


def through(text, part):
    return text[: text.index(part) + len(part)]


@pytest.mark.parametrize("name", t.REAL)
def test_every_system_message_reaches_the_prompt_and_moves_nothing_before_it(name):
    chat = [say("system", "First."), say("developer", "Second."), ASK, say("assistant", "Answer.")]
    chat.append(say("user", "Again."))
    before = prompt_text(real(name), chat)
    after = prompt_text(real(name), [*chat, say("assistant", "Twice."), say("system", "Third."), ASK])
    assert in_order(after, "First.", "Second.", "Question.", "Answer.", "Again.", "Twice.", "Third.")
    assert after.startswith(through(before, "Again."))


@pytest.mark.parametrize("name", [t.QWEN_3_5, t.GPT_OSS, "MiniMax-M2"])
def test_a_system_message_in_a_tool_loop_keeps_the_reasoning_before_it(name):
    chat = [ASK, calling(reasoning_content="Hmm."), result("Sunny.")]
    before = prompt_text(real(name), chat)
    for longer in ([*chat, say("system", "Hurry.")], [*chat[:2], say("system", "Hurry."), chat[2]]):
        after = prompt_text(real(name), longer)
        assert in_order(after, "Hmm.", "Sunny.", "Hurry.")
        assert after.startswith(through(before, "Sunny."))


def test_a_template_that_takes_a_chat_gets_it_as_it_is():
    chat = [say("system", "A"), say("system", "B"), say("user", "C"), say("user", "D"), say("system", "E")]
    turns = "".join(f"<|im_start|>{one['role']}\n{one['content']}<|im_end|>\n" for one in chat)
    assert prompt_text(real(t.QWEN), chat) == f"{turns}<|im_start|>assistant\n"


@pytest.mark.parametrize("name", [t.NEMO, t.MINISTRAL])
def test_mistral_merges_two_user_messages(name):
    chat = [say("user", "One."), say("user", "Two.")]
    given = copy.deepcopy(chat)
    assert prompt_text(real(name), given).endswith("[INST]One.\n\nTwo.[/INST]")
    assert given == chat


def test_mistral_keeps_its_system_message_in_a_tool_loop_that_the_user_interrupts():
    chat = [say("system", "Be brief."), ASK, calling(), result("Sunny.")]
    assert prompt_text(real(t.NEMO), chat).startswith("<s>[INST]Be brief.\n\nQuestion.[/INST][TOOL_CALLS]")
    interrupted = prompt_text(real(t.NEMO), [*chat, say("user", "Stop.")])
    assert interrupted.endswith("[/TOOL_RESULTS]OK.</s>[INST]Stop.[/INST]")


@pytest.mark.parametrize("said", ["", "I look."])
def test_deepseek_v3_goes_on_after_a_turn_of_calls(said):
    text = prompt_text(real(t.DEEPSEEK_V3), [ASK, calling(said), result("Sunny.")], functions=[WEATHER])
    call = 'weather\n```json\n{"city": "Oslo"}'
    assert in_order(text, "Today's weather", f"Question.<\uff5cAssistant\uff5c>{said}", call, "Sunny.")


def test_a_template_without_tools_gets_past_calls_as_text():
    model = serve("{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    assert prompt_text(model, [ASK, calling("I look."), result("Sunny.")]) == (
        '[user]Question.[assistant]I look.\n\nTool call: weather({"city": "Oslo"})[user]Tool result:\nSunny.'
    )


def test_a_result_with_an_unknown_id_answers_the_call_that_has_none():
    text = prompt_text(real("google-gemma-4-31B-it"), [ASK, calling(), say("tool", "Sunny.")])
    assert 'response:weather{value:<|"|>Sunny.<|"|>}' in text


def test_gpt_oss_continues_an_answer():
    model, chat = real(t.GPT_OSS), [ASK, say("assistant", "It is")]
    prompt = Conversation(chat, continue_final_message=True).prompt(model)
    assert t.decode(model, prompt.tokens).endswith("<|channel|>final<|message|>It is")
    parser = prompt.parser()
    events = parser.push(" sunny.", last=True)
    assert events == [Content(" sunny.")]


def test_gpt_oss_constrains_a_continued_answer_from_inside_its_message():
    family = FAMILIES["harmony"]
    prompt = prompt_text(real(t.GPT_OSS), [ASK, say("assistant", "It is")], continue_final_message=True)

    def accepts(spec, text):
        return Vocabulary(family.tokens).accepts(family.format().grammar(spec, prompt), text)

    number, forced = OutputSpec(schema={"type": "integer"}), OutputSpec((NOW,), required=True)
    assert accepts(number, "7")
    assert not accepts(number, "<|channel|>final<|message|>7")
    assert accepts(
        forced, " late.<|end|><|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}"
    )
    assert not accepts(forced, " late.")


def test_gpt_oss_takes_an_integer_enum_with_a_default():
    days = {"type": "integer", "enum": [1, 7], "default": 7}
    function = WEATHER._replace(parameters={"type": "object", "properties": {"days": days}})
    assert "days?: number, // default: 7," in prompt_text(real(t.GPT_OSS), [ASK], functions=[function])
    assert days["default"] == 7
    assert '"default": 7}' in prompt_text(real(t.QWEN), [ASK], functions=[function])


def test_a_prefill_survives_a_template_that_rewrites_reasoning():
    answer = "<think>Hmm.</think>It is"
    text = prompt_text(real(t.QWEN_3_5), [ASK, say("assistant", answer)], continue_final_message=True)
    assert text.endswith(f"<|im_start|>assistant\n{answer}")


@pytest.mark.parametrize(
    ("has", "given"),
    [
        (["xhigh", "medium", "low"], "low low low medium xhigh xhigh xhigh"),
        (["none", "high"], "none none high high high high high"),
        (None, "low low low medium high high high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(has, given):
    check = f"{{% if reasoning_effort not in {has} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
    model = serve((check if has else "") + "{{ reasoning_effort }}")
    asked = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    assert [prompt_text(model, [ASK], effort=effort) for effort in asked] == given.split()


def test_a_refusal_of_the_text_itself_is_reported_with_that_text():
    refusal = "{% if 'bad' in m.content %}{{ raise_exception(m.content) }}{% endif %}"
    model = serve(f"{{% for m in messages %}}{refusal}{{{{ m.content }}}}<|end|>{{% endfor %}}")
    with pytest.raises(ApiError, match=r"refused them: bad <\|end\|>"):
        prompt_text(model, [say("user", "bad <|end|>")])
