"""HTTP below the routes: JSON on the wire, and work that stops when its client leaves."""

import asyncio
import json
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.types import Receive

T = TypeVar("T")
Json = dict[str, Any]
MAX_BODY, MAX_TENSOR_BODY = 16 << 20, 64 << 20
CLIENT_LEFT = 499  # as nginx has it


def encode(content: Any) -> bytes:
    """ASCII, because some clients split lines at U+2028 and the like."""
    return json.dumps(content, separators=(",", ":")).encode()


def event(content: Any) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


def named_event(content: Json) -> bytes:
    return f"event: {content['type']}\n".encode() + event(content)


def is_oip(path: str) -> bool:
    """Whether it is for the Open Inference Protocol."""
    return path.startswith("/v2")


async def cancel_on_disconnect(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """For a route that has read its body."""
    if results := await run_until_disconnect(work, receive):
        return results[0]
    raise HTTPException(CLIENT_LEFT, "The client has left.")


async def run_until_disconnect(work: Coroutine[Any, Any, T], receive: Receive) -> list[T]:
    """Its result, or none if the client leaves first."""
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
