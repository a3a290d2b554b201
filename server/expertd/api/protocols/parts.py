"""A message's parts as text. The model reads nothing else, so any other part becomes a note."""

from typing import Any

from expertd.api.http.errors import invalid
from expertd.api.http.transport import Json

_TEXT_KEYS = {"refusal": "refusal"} | dict.fromkeys(
    ("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"
)
_NOUNS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "An image"),
    **dict.fromkeys(("file", "input_file", "document"), "A file"),
    **dict.fromkeys(("input_audio", "audio_url"), "A recording"),
    "video_url": "A video",
}


def part_text(part: Json) -> str:
    text = _text(part)
    return omission(str(part.get("type"))) if text is None else text


def omission(kind: str) -> str:
    return f"[{_NOUNS.get(kind, f'A part of type {kind[:40]!r}')} was left out: this model reads only text.]"


def refuse_new_attachments(messages: Any, param: str) -> Any:
    """Raises if the user has just attached what the model cannot read. Returns the messages, unvalidated.

    A client resends its history, so refusing an older one would end the session for good. What follows a
    tool's result counts as part of it, since agents pass on a tool's images that way.
    """
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        return messages
    turns = [index for index, one in enumerate(messages) if one.get("role") not in ("system", "developer")]
    if not turns or messages[turns[-1]].get("role") != "user":
        return messages
    if not any(_is_result(messages[index]) for index in turns[-2:]):
        newest = messages[turns[-1]]
        for part in [{"type": "image"}] if newest.get("images") else _parts(newest):
            kind = str(part.get("type"))
            if kind not in _TEXT_KEYS and _text(part) is None:
                problem = f"a part of type {kind[:40]!r} is not supported; the model reads only text"
                raise invalid(f"{param}[{turns[-1]}].content", problem)
    return messages


def _text(part: Json) -> str | None:
    kind, source = str(part.get("type")), part.get("source")
    if key := _TEXT_KEYS.get(kind):
        if not isinstance(text := part.get(key), str):
            raise ValueError(f"a {kind} part needs a string named {key}")
        return text
    if kind == "tool_reference":
        return f"[The tool {part.get('tool_name')} can be called.]"
    if kind == "document" and isinstance(source, dict) and source.get("type") == "text":
        return str(source.get("data", ""))
    if kind == "document" and isinstance(source, dict) and source.get("type") == "content":
        return source["content"] if isinstance(source.get("content"), str) else _paragraphs(source)
    if kind == "search_result":
        return f"{part.get('title')} ({source})\n{_paragraphs(part)}"
    return None


def _paragraphs(holder: Json) -> str:
    return "\n".join(map(part_text, _parts(holder)))


def _parts(message: Json) -> list[Json]:
    content = message.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _is_result(message: Json) -> bool:
    return (
        message.get("role") == "tool"
        or str(message.get("type")).endswith("_call_output")
        or any(part.get("type") == "tool_result" for part in _parts(message))
    )
