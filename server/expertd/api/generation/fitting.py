"""Merges and recasts the turns that a chat template would refuse or drop. Inputs are not changed.

No step looks past the next assistant turn, so a growing chat keeps the prefix that the cache holds.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from expertd.api.generation.probes import TemplateTraits
from expertd.api.parsers.history import INSTRUCTING_ROLES, MessageDict, Tools, paragraphs
from expertd.api.parsers.json_text import dumps

Messages = list[MessageDict]
# These turns fill a gap where a template wants the roles to alternate.
_FILLERS = {"user": "Continue.", "assistant": "OK."}
_EMPTY_USER = {"role": "user", "content": ""}


def fit_messages(messages: Messages, traits: TemplateTraits, *, continued: bool = False) -> Messages:
    """With `continued`, the model is to continue the last message."""
    if not traits.developer:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if not traits.empty_assistant:
        last = messages[-1] if continued else None
        messages = [m for m in messages if m is last or not _is_empty_answer(m)] or [_EMPTY_USER]
    starts = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"]
    rounds = [messages[start:end] for start, end in itertools.pairwise([0, *starts, len(messages)])]
    messages = [message for one in rounds for message in _place_results(one, traits)]
    if not traits.calls:
        messages = list(map(_calls_as_text, messages))
    if not traits.later_system:
        messages = _recast_later_instructions(messages)
    if not traits.opening_system:
        messages = _instructions_into_user(messages)
    messages = _open_with_user(messages, traits)
    if not traits.repeated_roles:
        messages = _merge_repeated_roles(messages)
    if not traits.text_with_calls:
        messages = [part for message in messages for part in _text_before_calls(message)]
    if not traits.repeated_roles and not traits.user_after_results:
        messages = list(_alternate(messages))
    return messages


def fit_tools(tools: Tools, traits: TemplateTraits) -> Tools:
    """Writes a default as text where the template would join it to a string."""

    def fitted(schema: Any) -> Any:
        has_choices = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
        if has_choices and not isinstance(schema.get("default", ""), str):
            return schema | {"default": dumps(schema["default"])}
        return schema

    def tool(one: dict[str, Any]) -> dict[str, Any]:
        parameters = one["function"].get("parameters", {})
        if not isinstance(parameters.get("properties"), dict):
            return one
        properties = {name: fitted(schema) for name, schema in parameters["properties"].items()}
        return one | {"function": one["function"] | {"parameters": parameters | {"properties": properties}}}

    return tools if traits.typed_defaults else list(map(tool, tools))


def _is_empty_answer(message: MessageDict) -> bool:
    return message["role"] == "assistant" and not message.get("content") and not message.get("tool_calls")


def _place_results(messages: Messages, traits: TemplateTraits) -> Messages:
    """Puts results straight after the calls of the first message, which is the only one that has any.

    A result whose id is unknown answers the first call that has no result, if there is one.
    """
    ids = [call["id"] for call in messages[0].get("tool_calls") or ()]
    known, answered = set(ids), {m.get("tool_call_id") for m in messages if m["role"] == "tool"}
    unanswered = (id for id in ids if id not in answered)
    results: Messages = []
    others: Messages = []
    for message in messages[1:] if ids else messages:
        id = message.get("tool_call_id")
        if message["role"] != "tool":
            others.append(message)
        elif id in known or (id := next(unanswered, None)) is not None:
            results.append(message | {"tool_call_id": id} if traits.calls else _result_as_text(message))
        else:
            others.append(message if traits.stray_results else _result_as_text(message))
    return [messages[0], *results, *others] if ids else others


def _result_as_text(message: MessageDict) -> MessageDict:
    return {"role": "user", "content": f"Tool result:\n{message['content']}"}


def _calls_as_text(message: MessageDict) -> MessageDict:
    if not message.get("tool_calls"):
        return message
    calls = ["Tool call: {name}({arguments})".format_map(call["function"]) for call in message["tool_calls"]]
    return _without(message, "tool_calls") | {"content": paragraphs(message["content"], *calls)}


def _recast_later_instructions(messages: Messages) -> Messages:
    """A note joins the turn before it, since a new user turn makes templates drop the reasoning so far."""
    turns: list[Messages] = []
    for message in messages:
        if message["role"] not in INSTRUCTING_ROLES or not turns:
            turns.append([message])
        elif turns[-1][0]["role"] in INSTRUCTING_ROLES:
            turns[-1].append(message)
        elif message["content"]:
            if turns[-1][0]["role"] == "assistant":
                turns.append([])
            turns[-1].append({"role": "user", "content": f"System message:\n{message['content']}"})
    return [_merged(*turn) for turn in turns]


def _instructions_into_user(messages: Messages) -> Messages:
    first, *rest = messages
    if first["role"] not in INSTRUCTING_ROLES:
        return messages
    user = first | {"role": "user"}
    return [_merged(user, rest[0]), *rest[1:]] if rest and rest[0]["role"] == "user" else [user, *rest]


def _open_with_user(messages: Messages, traits: TemplateTraits) -> Messages:
    roles = [message["role"] for message in messages]
    start = next((at for at, role in enumerate(roles) if role not in INSTRUCTING_ROLES), len(roles))
    lacks_user = not traits.no_user and "user" not in roles
    opens_wrongly = not traits.opening_assistant and roles[start : start + 1] not in ([], ["user"])
    if lacks_user or opens_wrongly:
        return [*messages[:start], _EMPTY_USER, *messages[start:]]
    return messages


def _merge_repeated_roles(messages: Messages) -> Messages:
    turns: list[Messages] = []
    for message in messages:
        repeats = turns and turns[-1][-1]["role"] == message["role"] != "tool"
        if repeats and not turns[-1][-1].get("tool_calls"):
            turns[-1].append(message)
        else:
            turns.append([message])
    return [_merged(*turn) for turn in turns]


def _text_before_calls(message: MessageDict) -> Messages:
    if not message.get("tool_calls") or not message["content"]:
        return [message]
    if not message["content"].strip():
        return [message | {"content": ""}]
    return [_without(message, "tool_calls", "reasoning_content"), message | {"content": ""}]


def _alternate(messages: Messages) -> Iterator[MessageDict]:
    """Such a template counts neither calls nor results as turns."""
    previous = None
    for message in messages:
        if message["role"] in _FILLERS and not message.get("tool_calls"):
            if message["role"] == previous:
                other = "assistant" if previous == "user" else "user"
                yield {"role": other, "content": _FILLERS[other]}
            previous = message["role"]
        yield message


def _merged(*messages: MessageDict) -> MessageDict:
    """Their texts are joined. For any other field, the first that has it wins."""
    if len(messages) == 1:
        return messages[0]
    fields = {key: value for message in reversed(messages) for key, value in message.items()}
    texts = fields.keys() & {"content", "reasoning_content"}
    return fields | {key: paragraphs(*(message.get(key) for message in messages)) for key in texts}


def _without(message: MessageDict, *keys: str) -> MessageDict:
    return {key: value for key, value in message.items() if key not in keys}
