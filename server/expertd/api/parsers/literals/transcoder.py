"""Streams arguments that are written as literals, as JSON."""

import json
import re
import sys
from typing import NamedTuple

from expertd.api.parsers.json_text import INVALID, PYTHON_CONSTANTS, dumps, escape, loads
from expertd.api.parsers.scanner import Reader, Scanner, Sink, discard
from expertd.api.parsers.syntax import Literals

_QUOTES = ('"""', "'''", '"', "'")
_SEPARATORS = re.compile(r"[\s,]*")
_KEY = re.compile(r"[^:=<(){},]*")
_SCALAR = re.compile(r"[^,)\]}<]*")
_JSON_ESCAPE = re.compile(r'\\([\\"bfnrt]|u[0-9a-fA-F]{4})')
_CODE_POINT = re.compile(r"\\(?:x([0-9a-fA-F]{2})|U([0-9a-fA-F]{8}))")
_LONGEST_ESCAPE = len(r"\U0010ffff")
# Some LFM2.5 templates leave the quotes in an argument unescaped, so what follows one shows if it closes.
_AFTER_ARGUMENT = re.compile(
    r"""['"]\s*(,[^=,'"()]+=|,?\s*\)\s*(,\s*[\w.-]+\(|\]?\s*(<\|tool_call_end\|>|\Z)))"""
)
_LOOKAHEAD = 96  # room for a name of 64 characters


class _Brackets(NamedTuple):
    close: str
    json: str  # the opening and the closing bracket that stand for them


_BRACKETS = {"{": _Brackets("}", "{}"), "[": _Brackets("]", "[]"), "(": _Brackets(")", "[]")}


class LiteralTranscoder:
    def __init__(self, scanner: Scanner, literals: Literals) -> None:
        self._scanner, self._literals = scanner, literals

    def arguments(self, write: Sink) -> Reader[None]:
        """Adds the brackets that the model forgot before a tag. A call that is cut short stays unclosed."""
        scanner = self._scanner
        scanner.advance(len(self._literals.open))
        write("{")
        unclosed = [_Brackets(self._literals.close, "{}")]
        separator = ""
        while unclosed:
            yield from scanner.run(_SEPARATORS, discard)
            if not (character := (yield from scanner.peek())):
                return
            if character in ")]}<" and not (yield from self._quote()):
                brackets = unclosed.pop()
                yield from scanner.take(brackets.close)
                write(brackets.json[1])
                separator = ", "
                continue
            write(separator)
            if unclosed[-1].json == "{}" and not (yield from self._key(write)):
                return
            separator = ", "
            if opened := _BRACKETS.get((yield from scanner.peek())):
                scanner.advance(1)
                write(opened.json[0])
                unclosed.append(opened)
                separator = ""
            elif quote := (yield from self._quote()):
                yield from self._string(quote, write, is_argument=len(unclosed) == 1)
            else:
                yield from self._scalar(write)

    def _quote(self) -> Reader[str]:
        """Returns the quote that comes next, unread, if one does."""
        for quote in filter(None, (self._literals.quote, *_QUOTES)):
            if (yield from self._scanner.sees(quote, or_truncated=True)):
                return quote
        return ""

    def _key(self, write: Sink) -> Reader[bool]:
        scanner = self._scanner
        pieces: list[str] = []
        if quote := (yield from self._quote()):
            yield from self._string(quote, write, is_argument=False)
            yield from scanner.skip_space()
        else:
            yield from scanner.run(_KEY, pieces.append)
            write(dumps("".join(pieces).strip()))
        if (yield from scanner.peek()) not in (":", "="):
            return False
        scanner.advance(1)
        write(": ")
        yield from scanner.skip_space()
        return True

    def _scalar(self, write: Sink) -> Reader[None]:
        """A word that is no number or constant is a string that lacks its quotes."""
        pieces: list[str] = []
        yield from self._scanner.run(_SCALAR, pieces.append)
        text = "".join(pieces).strip()
        value = loads(PYTHON_CONSTANTS.get(text, text))
        write(dumps(text if value is INVALID else value))

    def _string(self, quote: str, write: Sink, *, is_argument: bool) -> Reader[None]:
        scanner = self._scanner
        ends = (quote,) if quote == self._literals.quote else (quote, "\\")
        unescaped_quotes = is_argument and len(quote) == 1 and not self._literals.quote
        scanner.advance(len(quote))
        write('"')
        while end := (yield from scanner.until(ends, lambda text: write(escape(text)))):
            if end == "\\":
                write((yield from self._escape(quote)))
            elif unescaped_quotes and not _AFTER_ARGUMENT.match((yield from scanner.ahead(_LOOKAHEAD))):
                write(escape(scanner.advance(1)))
            else:
                scanner.advance(len(quote))
                write('"')
                return

    def _escape(self, quote: str) -> Reader[str]:
        """Reads an escape and returns its JSON. As in Python, an unknown escape keeps its backslash."""
        scanner = self._scanner
        text = yield from scanner.ahead(_LONGEST_ESCAPE)
        if match := _JSON_ESCAPE.match(text):
            return scanner.advance(match.end())
        if text[1:2] == "'" or (text[1:2] == "/" and quote == '"'):
            return scanner.advance(2)[1]
        if (match := _CODE_POINT.match(text)) and (code := int(match[1] or match[2], 16)) <= sys.maxunicode:
            scanner.advance(match.end())
            return json.dumps(chr(code))[1:-1]
        return escape(scanner.advance(1))
