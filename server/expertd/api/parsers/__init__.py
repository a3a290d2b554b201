"""How each model family writes reasoning and tool calls: parsers, grammars, and the history it expects."""

from expertd.api.parsers.detection import detect
from expertd.api.parsers.events import Arguments, Ask, Call, Content, Event, Reasoning, Tool
from expertd.api.parsers.format import Format
from expertd.api.parsers.scanner import Parser

__all__ = [
    "Arguments",
    "Ask",
    "Call",
    "Content",
    "Event",
    "Format",
    "Parser",
    "Reasoning",
    "Tool",
    "detect",
]
