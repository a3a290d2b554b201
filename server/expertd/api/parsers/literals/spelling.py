"""Writes a value as a literal."""

from typing import Any

from expertd.api.parsers.json_text import dumps
from expertd.api.parsers.syntax import Literals


def spell(value: Any, literals: Literals) -> str:
    if isinstance(value, str):
        return literals.quote + value + literals.quote if literals.quote else dumps(value)
    if isinstance(value, list):
        return f"[{literals.separator.join(spell(item, literals) for item in value)}]"
    if isinstance(value, dict):
        members = (spell_key(key, literals) + spell(item, literals) for key, item in value.items())
        return f"{{{literals.separator.join(members)}}}"
    return dumps(value) if literals.quote else repr(value)


def spell_key(key: str, literals: Literals) -> str:
    """Writes a key of a nested object, with its colon."""
    return f"{key}:" if literals.quote else f"{dumps(key)}: "


def spell_arguments(arguments: dict[str, Any], literals: Literals) -> str:
    members = (key + literals.assign + spell(value, literals) for key, value in arguments.items())
    return literals.open + literals.separator.join(members) + literals.close
