"""What a model's own template renders for a call is parsed back into that call, and fits its grammar."""

import functools
import re

import pytest

from expertd.api.parsers import OutputSpec, ToolSpec, detect
from expertd.api.parsers.json_text import dumps
from expertd.runtime.imports import torch_hidden
from tests.api.parsers.families import FAMILIES
from tests.support.formats import Vocabulary, answer, events
from tests.support.ggufs import LLAMA_CPP

TEMPLATES = LLAMA_CPP / "models/templates"
pytestmark = pytest.mark.skipif(not TEMPLATES.is_dir(), reason="needs `make llama-cpp`")

# Each template's family, and whether it shows reasoning.
MODELS = {
    "google-gemma-4-31B-it": ("gemma", True),
    "google-gemma-4-31B-it-interleaved": ("gemma", True),
    "moonshotai-Kimi-K2": ("kimi", False),
    "Kimi-K2-Instruct": ("kimi", False),
    "Kimi-K2-Thinking": ("kimi", True),
    "MiniMax-M2": ("minimax", True),
    "LFM2-8B-A1B": ("lfm2", False),
    "LFM2.5-Instruct": ("lfm2", False),
    "LFM2.5-8B-A1B": ("lfm2", True),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek-v3.2", True),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("qwen-xml", True),
    "Qwen3.5-4B": ("qwen-xml", True),
    "Qwen3-Coder": ("qwen-xml", False),
    "Qwen-Qwen3-0.6B": ("hermes", True),
    "ibm-granite-granite-4.0": ("hermes", False),
    "ibm-granite-granite-4.1": ("hermes", False),
    "GLM-4.6": ("glm", True),
    "GLM-4.7-Flash": ("glm-compact", True),
}
STRING = {"type": "string"}
EDIT = ToolSpec(
    "mcp__fs-edit",
    {
        "type": "object",
        "properties": {
            "path": STRING,
            "code": STRING,
            "line": {"type": "integer"},
            "ratio": {"type": "number"},
            "force": {"type": "boolean"},
            "tags": {"type": "array", "items": STRING},
            "options": {"type": "object"},
        },
        "required": ["path"],
    },
)
TOOLS = (EDIT, ToolSpec("now", {"type": "object", "properties": {}}))
PLAIN = {"path": "12", "code": 'if a < b:\n  c = {"\u00e9": [1]}', "line": -3, "ratio": 0.5, "force": True}
NESTED = {"path": "it's f('a')", "tags": ["x, y", ""], "options": {"a": {"b": [None, False]}, "c": "}"}}
END_OF_TURN = r"<\|tool_response>|<turn\|>|<\|im_end\|>|\[e~\[|<\uff5cend\u2581of|<\|end_of_text\|>|\Z"


@functools.cache
def load(model):
    with torch_hidden():
        from transformers.utils.chat_template_utils import _compile_jinja_template

    source = (TEMPLATES / f"{model}.jinja").read_text()
    # llama.cpp's copies of two Kimi templates queue ids in a list, which transformers' sandbox forbids.
    source = source.replace("tool_response_queue.ids.append(formatted_id)", "none")
    tokens = FAMILIES[MODELS[model][0]].tokens
    return _compile_jinja_template(source), detect(source, {text: 257 + n for n, text in enumerate(tokens)})


def render(model, messages, **variables):
    template, format = load(model)
    functions = [{"name": tool.name, "description": "", "parameters": tool.parameters} for tool in TOOLS]
    tools = [{"type": "function", "function": function} for function in functions]
    messages = format.adapt([{"role": "user", "content": "Go."}, *messages], tools)
    return template.render(messages=messages, tools=tools, bos_token="", enable_thinking=True, **variables)


def calling(calls, first_id=0):
    functions = [{"name": name, "arguments": dumps(arguments)} for name, arguments in calls]
    made = [{"id": f"c{n}", "type": "function", "function": one} for n, one in enumerate(functions, first_id)]
    return {"role": "assistant", "content": "", "tool_calls": made}


def written(model, calls):
    """Returns the prompt, and what the model would write after it."""
    thoughts = dict.fromkeys(("reasoning_content", "thinking"), "Hm.") if MODELS[model][1] else {}
    prompt = render(model, [], add_generation_prompt=True)
    whole = render(model, [calling(calls) | thoughts], add_generation_prompt=False)
    assert whole.startswith(prompt)
    return prompt, re.split(END_OF_TURN, whole.removeprefix(prompt))[0].rstrip()


@pytest.mark.parametrize("model", MODELS)
def test_a_rendered_call_is_parsed_back_at_any_split(model):
    family, thinks = MODELS[model]
    format, spec = load(model)[1], OutputSpec(TOOLS)
    calls = [(EDIT.name, PLAIN), ("now", {}), (EDIT.name, NESTED)]
    prompt, text = written(model, calls)
    assert format.name == family.removesuffix("-compact")
    assert answer(format, spec, text, prompt) == ("Hm." if thinks else "", "", calls)
    whole = events(format, spec, [text], prompt)
    assert events(format, spec, text, prompt) == whole
    for cut in range(0, len(text), 29):
        assert events(format, spec, [text[:cut], text[cut:]], prompt) == whole


@pytest.mark.parametrize("model", MODELS)
def test_a_rendered_call_fits_the_grammar(model):
    family = FAMILIES[MODELS[model][0]]
    arguments = NESTED | {"path": "a b"}
    prompt, text = written(model, [(EDIT.name, PLAIN), ("now", {}), (EDIT.name, arguments)])
    spec = OutputSpec(tuple(tool._replace(strict=True) for tool in TOOLS), required=True)
    grammar, vocabulary = load(model)[1].grammar(spec, prompt), Vocabulary(family.tokens)
    assert vocabulary.accepts(grammar, text), text
    assert not vocabulary.accepts(grammar, text.replace("-3", "-3.5"))


def test_kimi_finds_each_result_under_the_id_of_its_call():
    turns = []
    for n in range(2):
        turns += [calling([("now", {})], n), {"role": "tool", "tool_call_id": f"c{n}", "content": "noon"}]
    text = render("moonshotai-Kimi-K2", turns)
    ids = re.findall(r"<\|tool_call_begin\|>(functions\.now:\d)", text)
    assert len(ids) == 2
    assert re.findall(r"## Return of ([\w.:]+)", text) == ids
    numbered = load("Kimi-K2-Thinking")[1].adapt(turns)  # later templates count through the whole chat
    assert numbered[2]["tool_calls"][0]["id"] == numbered[3]["tool_call_id"] == "functions.now:1"
