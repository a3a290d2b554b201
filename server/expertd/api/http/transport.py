"""JSON and SSE encoding, and cancellation when a client disconnects."""

import asyncio
import json
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.types import Receive

T = TypeVar("T")
Json = dict[str, Any]
MAX_BODY, MAX_TENSOR_BODY = 16 << 20, 64 << 20
KEEP_ALIVE = b": keep-alive\n\n"
CLIENT_LEFT = 499  # nginx's status for a disconnect


def encode(content: Any) -> bytes:
    """Writes ASCII only, because some clients split lines at U+2028 and the like."""
    return json.dumps(content, separators=(",", ":")).encode()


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
