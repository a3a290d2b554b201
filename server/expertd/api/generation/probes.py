"""Learns what a chat template refuses, drops or moves, by rendering short chats."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from expertd.api.parsers.history import MessageDict

Render = Callable[..., str]  # takes messages and the template's variables, and raises ValueError
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_COMMON_EFFORTS = ("low", "medium", "high")
_CALL_ID = "probe1234"


@dataclass(frozen=True)
class TemplateTraits:
    """What a template renders whole and in order. The defaults describe one that takes anything."""

    opening_system: bool = True
    developer: bool = True  # as a role apart from system
    later_system: bool = True
    no_user: bool = True
    opening_assistant: bool = True
    empty_assistant: bool = True
    repeated_roles: bool = True
    calls: bool = True  # with their results
    text_with_calls: bool = True
    stray_results: bool = True  # that follow no call
    user_after_results: bool = True
    typed_defaults: bool = True  # a default that is no string, beside an enum


def learn_traits(render: Render, source: str, *, with_tools: bool) -> TemplateTraits:
    def rendered(*turns: str, parameter: dict[str, Any] | None = None) -> str:
        tools = [_tool(parameter or {"type": "string"})] if with_tools else None
        messages = [_message(turn, f"probe{at}x") for at, turn in enumerate(turns)]
        try:
            return render(messages, tools=tools, add_generation_prompt=True)
        except ValueError:
            return ""

    def keeps(*turns: str) -> bool:
        text = rendered(*turns)
        wanted = [f"probe{at}x" for at, turn in enumerate(turns) if turn != "empty"]
        has_call = "text+call" not in turns or "probe_argument" in text
        return has_call and list(dict.fromkeys(re.findall(r"probe\d+x", text))) == wanted

    if not keeps("user", "assistant", "user"):  # nothing can be learnt, so it gets each chat as it is
        return TemplateTraits(developer="developer" in source)
    calls = keeps("user", "call", "tool", "assistant", "user")
    loop = ("call", "tool") if calls else ()
    opening_system = keeps("system", "user", "assistant", "user", *loop)
    later_system = opening_system and keeps("system", "system", "user", "assistant", "system", "user")
    knows_developer = "developer" in source and rendered("developer", "user") != rendered("system", "user")
    later_developer = ("assistant", "developer", "user") if later_system else ()
    return TemplateTraits(
        opening_system=opening_system,
        developer=knows_developer and keeps("developer", "user", *later_developer),
        later_system=later_system,
        no_user=keeps("system"),
        opening_assistant=keeps("assistant", "user"),
        empty_assistant=keeps("user", "empty", "user"),
        repeated_roles=keeps("user", "user", "assistant", "assistant", "user"),
        calls=calls,
        text_with_calls=keeps("user", "text+call", "tool", "assistant", "user"),
        stray_results=calls and keeps("user", "tool", "assistant", "tool"),
        user_after_results=keeps("user", "call", "tool", "user"),
        typed_defaults=bool(rendered("user", parameter={"type": "integer", "enum": [1, 2], "default": 1})),
    )


def learn_efforts(render: Render, source: str) -> list[str]:
    """Some templates print any effort, so an uncommon one counts only if the template names it."""

    def takes(effort: str) -> bool:
        try:
            render(
                [_message("user", "Hello")], add_generation_prompt=True, **effort_variables(effort, effort)
            )
        except ValueError:
            return False
        return True

    named = [one for one in EFFORTS if one in _COMMON_EFFORTS or re.search(f"['\"]{one}['\"]", source)]
    return list(filter(takes, named)) or list(_COMMON_EFFORTS)


def effort_variables(asked: str, given: str) -> dict[str, Any]:
    return dict.fromkeys(("enable_thinking", "thinking"), asked != "none") | {"reasoning_effort": given}


def _message(turn: str, text: str) -> MessageDict:
    if turn in ("call", "text+call"):
        content, argument = ("", text) if turn == "call" else (text, "probe_argument")
        function = {"name": "look", "arguments": f'{{"at": "{argument}"}}'}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return {"role": "assistant", "content": content, "tool_calls": [call]}
    if turn == "tool":
        return {"role": "tool", "content": text, "tool_call_id": _CALL_ID}
    return {"role": "assistant", "content": ""} if turn == "empty" else {"role": turn, "content": text}


def _tool(parameter: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"at": parameter | {"description": "Where."}}}
    return {
        "type": "function",
        "function": {"name": "look", "description": "Looks.", "parameters": parameters},
    }
