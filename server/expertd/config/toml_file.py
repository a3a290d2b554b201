"""Reads the file of `--config` as the text that a command line would give for each option."""

import difflib
import tomllib
from collections.abc import Sequence
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from expertd.config.option import Option, as_text, flag, options_of

Given = bool | str | list[str]
_MAX_BYTES = 2**20


def read_options(path: Path, config: type) -> dict[str, Given]:
    """Raises ValueError. It quotes no value, which may be a secret."""
    options = {name: declared for name, declared in options_of(config).items() if not declared[1].hidden}
    given: dict[str, Given] = {}
    for key, value in _load(path).items():
        name = key.replace("-", "_")
        if name not in options:
            raise ValueError(_describe_unknown(key, value, list(options)))
        if name in given:
            raise ValueError(f"{key} is given twice")
        given[name] = _checked(key, value, *options[name])
    return given


def key_of(name: str) -> str:
    return flag(name).removeprefix("--")


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from error
    if len(content) > _MAX_BYTES:
        raise ValueError("it is over 1 MiB, which is too large for a file of options")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        if isinstance(error, UnicodeDecodeError) or b"\0" in content:
            raise ValueError("it is not UTF-8 text; save it as UTF-8") from error
        raise ValueError(f"it is not TOML: {error}") from error


def _describe_unknown(key: str, value: object, names: list[str]) -> str:
    if isinstance(value, dict):
        return f"{key!r} is a table, but every option belongs at the top level"
    close = difflib.get_close_matches(key.lower(), map(key_of, names), 1, cutoff=0.75)
    return f"{key!r} is not an option of this command" + (f"; did you mean {close[0]}?" if close else "")


def _checked(key: str, value: object, kind: Any, option: Option) -> Given:
    if isinstance(kind, UnionType):
        kind = get_args(kind)[0]  # the other is None
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError(f"{key} must be true or false, without quotes")
        return value

    is_list = get_origin(kind) is Sequence
    allowed: tuple[type, ...]
    if option.repeated:
        allowed, expected = (str,), "a string in quotes, or a list of them"
    elif is_list:
        allowed, expected = (str, int), "a list of strings or whole numbers, or one string with commas"
    elif kind in (int, float) and option.parse:
        allowed, expected = (str, int, float), "a number, or a string in quotes"
    elif kind is int:
        allowed, expected = (int,), "a whole number, without quotes"
    else:
        allowed, expected = (str,), "a string in quotes"
    values = value if is_list and isinstance(value, list) else [value]
    if any(type(one) not in allowed for one in values):
        raise ValueError(f"{key} must be {expected}")
    texts = [as_text(one) for one in values]
    if any("\0" in text for text in texts):
        raise ValueError(f"{key} holds a null character")
    return texts if option.repeated else ",".join(texts)
