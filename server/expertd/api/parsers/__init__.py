"""Each model family's reasoning parser, tool parser, tool grammar and chat history format."""

from expertd.api.parsers.chat_format import ChatFormat
from expertd.api.parsers.detection import detect
from expertd.api.parsers.events import (
    Arguments,
    Content,
    Event,
    OutputSpec,
    Reasoning,
    ToolCallStart,
    ToolSpec,
)
from expertd.api.parsers.scanner import OutputParser

__all__ = [
    "Arguments",
    "ChatFormat",
    "Content",
    "Event",
    "OutputParser",
    "OutputSpec",
    "Reasoning",
    "ToolCallStart",
    "ToolSpec",
    "detect",
]
