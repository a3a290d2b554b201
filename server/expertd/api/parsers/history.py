"""Rewrites OpenAI's messages as each family's chat templates want them. Inputs are not changed."""

import hashlib
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from expertd.api.parsers.json_text import dumps, loads
from expertd.api.parsers.syntax import GRANITE, ToolCallSyntax

MessageDict = dict[str, Any]
Tools = Sequence[dict[str, Any]]  # as a chat template takes them
Transform = Callable[[list[MessageDict], Tools], list[MessageDict]]

MISTRAL_ID_LENGTH = 9
INSTRUCTING_ROLES = ("system", "developer")


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def parse_arguments(messages: list[MessageDict], tools: Tools) -> list[MessageDict]:
    def parsed(call: MessageDict) -> MessageDict:
        text = call["function"]["arguments"]
        value = loads(text.strip() or "{}")
        arguments = value if isinstance(value, dict) else {"arguments": text}
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        m | {"tool_calls": list(map(parsed, m["tool_calls"]))} if "tool_calls" in m else m for m in messages
    ]


def shorten_ids(messages: list[MessageDict], tools: Tools) -> list[MessageDict]:
    def short(name: str) -> str:
        if re.fullmatch(f"[A-Za-z0-9]{{{MISTRAL_ID_LENGTH}}}", name):
            return name
        return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:MISTRAL_ID_LENGTH]

    def shortened(message: MessageDict) -> MessageDict:
        if "tool_calls" in message:
            return message | {"tool_calls": [c | {"id": short(c["id"])} for c in message["tool_calls"]]}
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        return message

    return list(map(shortened, messages))


def null_content(messages: list[MessageDict], tools: Tools) -> list[MessageDict]:
    """DeepSeek's templates know a message of calls by its null content."""
    return [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages]


def list_tools(syntax: ToolCallSyntax, messages: list[MessageDict], tools: Tools) -> list[MessageDict]:
    """Lists the tools in the system message, for a template that never does."""
    if not tools:
        return messages
    listing = "\n".join(dumps(tool.get("function", tool)) for tool in tools)
    call = f"{syntax.open}{syntax.before}NAME{syntax.middle}ARGUMENTS{syntax.after}{syntax.last}"
    text = (
        f"## Tools\nYou may call these tools:\n{listing}\n\nWith ARGUMENTS as a JSON object, write:\n{call}"
    )
    return _instruct(messages, text)


def granite_turns(messages: list[MessageDict], tools: Tools) -> list[MessageDict]:
    """Granite 3's template ignores calls, and explains them only in its own system message."""

    def turn(message: MessageDict) -> MessageDict:
        if message["role"] == "tool":
            return message | {"role": "tool_response"}
        if "tool_calls" not in message:
            return message
        calls = [
            {key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]
        ]
        return {"role": message["role"], "content": message["content"] + GRANITE.open + dumps(calls)}

    if tools and _has_system(messages):
        how = f"When a tool is required, respond with {GRANITE.open} followed by a JSON list of tools used."
        messages = _instruct(messages, how)
    return list(map(turn, messages))


def harmony_turns(messages: list[MessageDict], tools: Tools) -> list[MessageDict]:
    """gpt-oss's template writes one call a message, and credits a result to the call just before it.

    It writes the text beside a call as reasoning, which it drops once an answer follows. From then on, that
    text is a message of its own.
    """
    answers = [at for at, m in enumerate(messages) if m["role"] == "assistant" and "tool_calls" not in m]
    turns: list[MessageDict] = []
    waiting = OrderedDict[int, MessageDict]()  # calls whose results have not come, by position
    positions = defaultdict[str | None, deque[int]](deque)  # of those calls, by id
    for at, message in enumerate(messages):
        if message["role"] == "tool":
            if waiting:
                first = next(iter(waiting.values()))["tool_calls"][0]["id"]
                turns.append(
                    waiting.pop((positions[message.get("tool_call_id")] or positions[first]).popleft())
                )
            turns.append(message)
            continue
        turns += waiting.values()
        waiting.clear()
        positions.clear()
        for position, call in enumerate(message.get("tool_calls", ())):
            waiting[position] = {"role": "assistant", "content": "", "tool_calls": [call]}
            positions[call["id"]].append(position)
        thinking = message.get("reasoning_content", "")
        if not waiting:
            turns.append(message | {"thinking": thinking} if thinking else message)
        elif message["content"] and answers and at < answers[-1]:
            turns.append({"role": "assistant", "content": message["content"]})
        elif thinking := paragraphs(thinking, message["content"]):  # it refuses to take both
            waiting[0]["thinking"] = thinking
    return [*turns, *waiting.values()]


def _has_system(messages: list[MessageDict]) -> bool:
    return bool(messages) and messages[0]["role"] in INSTRUCTING_ROLES


def _instruct(messages: list[MessageDict], text: str) -> list[MessageDict]:
    if not _has_system(messages):
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
