"""Seeded fuzzing of the parsers of a model's output. FUZZ_ROUNDS makes it longer."""

import json
import os
import random
import re
import tracemalloc

import pytest

from expertd.api.parsers import Arguments, OutputSpec, ToolCallStart, ToolSpec
from tests.api.parsers.families import FAMILIES
from tests.support.formats import TOOLS, events

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
ODD = [
    *"\\\"'`[]{}()<>,:=\n\0 \u2028\N{FOX FACE}",
    *(r"\u", r"\ud800", r"\U00110000", r"\U0000d800", r"\x", '"""', "'''", "1e999", "NaN", "None", "-", "0x"),
    *(
        "9" * 4400,
        "{[]: 1}",
        "{1, 2}",
        "[b'']",
        "[1j]",
        "[...]",
        "{(1,): 2}",
        "[-(-1)]",
        r"['\N{x}']",
        r"['\d']",
    ),
]
# A request's schema need not be valid unless it is strict.
SCHEMAS = [
    *({"type": kind} for kind in ("string", "integer", "array", "object", ["null", "array"], {}, [[]], 5)),
    *({"$ref": reference} for reference in ("#", "#/properties/city", "#/x/y", 5)),
    *({key: value} for key in ("anyOf", "enum", "const", "allOf") for value in ([], [[], {}], "a", None)),
    *(True, None, []),
]


def mutated(draw, family):
    words = re.findall(r"<[^<>]+>|\[[A-Z_/]+\]|\w+|\W", draw.choice(["", family.thought]) + family.calls)
    stock = [*words, *family.tokens]
    for _ in range(draw.randint(1, 4)):
        values = [at for at, word in enumerate(words) if word in ("Paris", "2")]
        at = draw.choice(values) if values and draw.random() < 0.3 else draw.randrange(len(words) + 1)
        new = draw.choice([[], [draw.choice(ODD)], draw.choices(stock + ODD, k=3), words[at : at + 9]])
        repeats = 1100 if draw.random() < 0.02 and len("".join(new)) < 20 else 1  # past the recursion limit
        words[at : at + draw.choice([0, 1, 1, 5, 999])] = new * repeats
    return "".join(words)


def random_spec(draw):
    properties = {"city": draw.choice(SCHEMAS), "days": draw.choice(SCHEMAS)}
    odd = ToolSpec("weather", {"properties": draw.choice([properties, properties, [], 5])}), TOOLS[1]
    return draw.choice([OutputSpec(odd), OutputSpec(odd), OutputSpec(TOOLS, parallel=False), OutputSpec()])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FAMILIES)
def test_mangled_output_gives_the_same_sound_events_however_it_is_cut(name):
    format, draw, calls = FAMILIES[name].format(), random.Random(name), 0
    for _ in range(ROUNDS):
        text, spec, prompt = (
            mutated(draw, FAMILIES[name]),
            random_spec(draw),
            draw.choice(["", "", "<think>"]),
        )
        whole, step = events(format, spec, [text], prompt), draw.randint(1, 9)
        chunks = [text[at : at + step] for at in range(0, len(text), step)]
        assert events(format, spec, chunks, prompt) == whole, text
        written = json.dumps([vars(event) for event in whole], ensure_ascii=False).encode()
        assert len(written) < 20 * len(text) + 200, text
        names = [event.name for event in whole if isinstance(event, ToolCallStart)]
        assert set(names) <= {tool.name for tool in spec.tools}, text
        assert sum(isinstance(event, Arguments) for event in whole) <= len(names), text
        calls += len(names)
    assert calls > ROUNDS / 10


@pytest.mark.parametrize(
    "value", ["[" + "0," * 50_000 + "'']", "[" * 5000, f"[{10**400} + 1j]"], ids=["long", "deep", "complex"]
)
def test_a_huge_literal_takes_memory_in_proportion(value):
    family = FAMILIES["qwen-xml"]
    spec = OutputSpec((ToolSpec("weather", {"properties": {"days": {"type": "array"}}}),))
    tracemalloc.start()
    try:
        parsed = events(family.format(), spec, [family.calls.replace("\n2\n", f"\n{value}\n")])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert json.loads(parsed[1].text)["city"] == "Paris" and peak < 10 << 20
