"""How each model family writes reasoning and tool calls: parsers, grammars, and the history it expects."""

from expertd.api.formats.detection import detect
from expertd.api.formats.events import Arguments, Ask, Call, Content, Event, Reasoning, Tool
from expertd.api.formats.format import Format
from expertd.api.formats.scanner import Parser
from expertd.api.formats.schemas import check_schema
from expertd.api.formats.validation import TooComplex

__all__ = [
    "Arguments",
    "Ask",
    "Call",
    "Content",
    "Event",
    "Format",
    "Parser",
    "Reasoning",
    "TooComplex",
    "Tool",
    "check_schema",
    "detect",
]
