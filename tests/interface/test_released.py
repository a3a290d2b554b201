"""What a release made public stays as it was. Later changes may only add to it."""

import dataclasses
import json
from pathlib import Path

import pytest

from expertd_kernels import Activation, ExpertShape
from tests.interface import describe

RELEASES = sorted((Path(__file__).parents[1] / "data").glob("interface-*.json"))
# ExpertShape takes these old keywords even where its signature shows only the new ones.
OLD_KEYWORDS = {"hidden_size": "width", "intermediate_size": "inner", "output_size": "out_width"}
SHAPE = "expertd_kernels.ExpertShape() > "


def by_old_keywords(facts):
    old_names = {SHAPE + new: SHAPE + old for new, old in OLD_KEYWORDS.items()}
    return {old_names.get(name, name): properties for name, properties in facts.items()}


@pytest.fixture(scope="module")
def today(scripted):
    return describe.interface(scripted.http)


@pytest.mark.parametrize("group", ["commands", "routes", "metrics", "exports", "protos"])
def test_the_interface_has_only_grown(today, group):
    assert RELEASES
    for release in RELEASES:
        recorded = json.loads(release.read_text())[group]
        broken = list(describe.breaks(by_old_keywords(recorded), by_old_keywords(today[group])))
        assert not broken, "\n".join([f"These changes break {release.name}:", *broken])


def test_an_expert_shape_keeps_its_old_names():
    shape = ExpertShape(experts=2, width=3, inner=5, out_width=7, gated=True, activation=Activation.SILU)
    assert shape == ExpertShape(2, 3, 5, 7, True, Activation.SILU)
    sizes = {"width": 3, "inner": 5, "out_width": 7}
    assert {name: getattr(shape, name) for name in sizes} == sizes
    for changed in sizes:
        replaced = dataclasses.replace(shape, **{changed: 11})
        assert {name: getattr(replaced, name) for name in sizes} == sizes | {changed: 11}


def released(a, b=1): ...


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda a, b=1, c=2, *, d=3: None, []),
        (lambda a=0, b=1: None, []),
        (lambda a: None, ["f() > b is gone"]),
        (lambda a, c=1: None, ["f() > b is gone"]),
        (lambda a, b=2: None, ["f() > b: default was 1, and is now 2"]),
        (lambda a, c=2, b=1: None, ["f() > b: position was 1, and is now 2"]),
        (lambda a, b=1, *, c: None, ["f() > c is newly required"]),
        (lambda a, b: None, ["f() > b: default was 1, and is now 'absent'", "f() > b is newly required"]),
    ],
)
def test_the_comparison_lets_only_additions_to_a_signature_pass(later, expected):
    recorded, today = (dict(describe.signature("f", function)) for function in (released, later))
    assert list(describe.breaks(recorded, today)) == expected


def test_the_comparison_lets_only_additions_to_commands_pass():
    recorded = {"run": {}, "run > --to": {"choices": ["a", "b"], "required": ["--to"]}}
    aliased = {"choices": ["a", "b", "c"], "required": ["--to", "-t"]}
    new_command = {"stop": {}, "stop > --id": {"required": ["--id"]}}
    grown = {"run": {}, "run > --to": aliased, "run > -t": aliased} | new_command
    assert not list(describe.breaks(recorded, grown))

    narrowed = {"run": {}, "run > --to": {"choices": ["a"]}, "run > --id": {"required": ["--id"]}}
    assert list(describe.breaks(recorded, narrowed)) == [
        "run > --to: choices was ['a', 'b'], and is now ['a']",
        "run > --id is newly required",
    ]
