"""A scripted model whose template has reasoning and tools, in the manner of Qwen's."""

from tests.support import models
from tests.support.servers import Server

KEY, NAME, ORIGIN = "sesame", "tiny", "https://app.example"
_CALL = ["<tool_call>", '\n{"name": "weather", ', '"arguments": {"city"', ': "Oslo"}}\n', "</tool_call>"]
SCRIPTS = [
    *models.SCRIPTS,
    (["<ask>", "<think>", "Let me", " see.", "</think>", "One", " moment.", *_CALL], models.END),
]
# The last message's text ends the prompt, so that it can start a script.
TEMPLATE = """\
{%- if tools %}Use <tool_call>{"name": .., "arguments": ..}</tool_call>: {{ tools | tojson }}{% endif %}
{%- if reasoning_effort %}[effort {{ reasoning_effort }} {{ enable_thinking }}]{% endif %}{{ motto }}
{%- for m in messages %}[{{ m.role }}]
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}"""
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Today's weather", "parameters": CITY}
CLOCK = {"name": "clock", "description": "The time", "parameters": CITY}


def server(folder, scripts=SCRIPTS):
    models.save_scripted(folder, scripts)
    models.edit_json(folder / "generation_config.json", temperature=0.7, top_k=1, top_p=7)
    (template := folder / "other.jinja").write_text(TEMPLATE)
    options = [f"--chat-template={template}", f"--served-model-name={NAME}", "--served-model-name=alias"]
    return Server(folder, *options, f"--cors-origin={ORIGIN}", "--max-queue=48", "--threads=1", key=KEY)
