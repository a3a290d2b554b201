"""Rewrites the calls in a history for the templates that would not show them as the model wrote them."""

from expertd.api.parsers.history import MessageDict, Tools
from expertd.api.parsers.literals.spelling import spell_arguments
from expertd.api.parsers.syntax import LFM2, PYTHON_LITERALS


def kimi_ids(messages: list[MessageDict], tools: Tools, *, per_message: bool = False) -> list[MessageDict]:
    """Kimi's id for a call is `functions.NAME:INDEX`, and its templates show a call or result by its id."""
    renamed: dict[str, str] = {}
    rewritten = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for index, call in enumerate(message["tool_calls"], 0 if per_message else count):
                renamed[call["id"]] = f"functions.{call['function']['name']}:{index}"
                calls.append(call | {"id": renamed[call["id"]]})
            count += len(calls)
            rewritten.append(message | {"tool_calls": calls})
        elif message.get("tool_call_id") in renamed:
            rewritten.append(message | {"tool_call_id": renamed[message["tool_call_id"]]})
        else:
            rewritten.append(message)
    return rewritten


def lfm2_turns(messages: list[MessageDict], tools: Tools) -> list[MessageDict]:
    """Most of LFM2's templates ignore calls, so these become part of the content."""

    def turn(message: MessageDict) -> MessageDict:
        if "tool_calls" not in message:
            return message
        functions = (call["function"] for call in message["tool_calls"])
        calls = LFM2.between.join(
            f["name"] + spell_arguments(f["arguments"], PYTHON_LITERALS) for f in functions
        )
        content = message.get("content", "") + LFM2.open + LFM2.first + calls + LFM2.last
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    return list(map(turn, messages))
