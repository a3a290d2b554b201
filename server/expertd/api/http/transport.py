"""JSON and SSE encoding, and cancellation when a client disconnects."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import NDArray
from starlette.exceptions import HTTPException
from starlette.types import Receive

T = TypeVar("T")
Json = dict[str, Any]
MAX_BODY, MAX_TENSOR_BODY = 16 << 20, 64 << 20
KEEP_ALIVE = b": keep-alive\n\n"
CLIENT_LEFT = 499  # nginx's status for a disconnect
PART_BYTES = 1 << 18
_BATCH_ROWS, _BATCH_CHARACTERS = 256, 1 << 16


@dataclass(frozen=True)
class LazyArray:
    """A JSON array of small values, each made from an item only when it is written."""

    items: Sequence[Any] | NDArray[Any]
    convert: Callable[[Any], Any] = lambda item: item

    def __iter__(self) -> Iterator[Any]:
        return map(self.convert, self.items)


def encode(content: Any) -> bytes:
    """Writes ASCII only, because some clients split lines at U+2028 and the like."""
    return json.dumps(content, separators=(",", ":"), default=list).encode()


def encode_parts(content: Any) -> Iterator[bytes]:
    """Yields what `encode` returns, in parts. No step holds the GIL for long, or needs the whole."""
    part = bytearray()
    for piece in _pieces(content):
        part += piece
        if len(part) >= PART_BYTES:
            yield bytes(part)
            part.clear()
    yield bytes(part)


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"") + encode(str(key)) + b":"
            yield from _pieces(item)
        yield b"}"
    elif isinstance(value, LazyArray):
        yield b"["
        for at in range(0, len(value.items), _BATCH_ROWS):
            batch = LazyArray(value.items[at : at + _BATCH_ROWS], value.convert)
            yield (b"," if at else b"") + encode(batch)[1:-1]
        yield b"]"
    elif isinstance(value, list | Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from _pieces(item)
        yield b"]"
    elif isinstance(value, str):
        yield b'"'
        for at in range(0, len(value), _BATCH_CHARACTERS):
            yield encode(value[at : at + _BATCH_CHARACTERS])[1:-1]
        yield b'"'
    else:
        yield encode(value)


def event(content: Any) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


def named_event(content: Json) -> bytes:
    return f"event: {content['type']}\n".encode() + event(content)


def is_oip(path: str) -> bool:
    """Whether the path belongs to the Open Inference Protocol."""
    return path.startswith("/v2")


async def cancel_on_disconnect(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """Returns the result, or raises if the client disconnects. The body must have been read."""
    if results := await run_until_disconnect(work, receive):
        return results[0]
    raise HTTPException(CLIENT_LEFT, "The client has left.")


async def run_until_disconnect(work: Coroutine[Any, Any, T], receive: Receive) -> list[T]:
    """Returns a list of the one result, or an empty list if the client disconnects first."""
    working, disconnect = asyncio.create_task(work), asyncio.create_task(_wait_for_disconnect(receive))
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return [working.result()] if working.done() else []
    finally:
        working.cancel()
        disconnect.cancel()


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
