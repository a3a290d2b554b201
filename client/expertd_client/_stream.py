import json
from collections.abc import Generator, Iterator
from typing import Self

import httpx

from expertd_client import _errors, _wire
from expertd_client._types import Completion


class Stream(Iterator[Completion]):
    """An answer's chunks. Closing it, or dropping it, frees the connection and stops the generation."""

    def __init__(self, response: httpx.Response) -> None:
        self._response, self._chunks, self._closed = response, _chunks(response), False

    def __next__(self) -> Completion:
        try:
            if not self._closed:
                return next(self._chunks)
        except _errors.TransportError:
            if not self._closed:
                raise
        raise StopIteration

    def close(self) -> None:
        """Any thread may call it. A reader then sees the stream end."""
        self._closed = True
        self._response.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


def _chunks(response: httpx.Response) -> Generator[Completion]:
    done, rest = False, b""
    try:
        with _errors.translated(response.url):
            for data in response.iter_bytes():  # `iter_lines` would also split at U+2028
                *lines, rest = (rest + data).split(b"\n")
                for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if payload == b"[DONE]":
                        done = True
                    elif "error" in (body := json.loads(payload)):
                        raise _errors.from_body(body["error"])
                    else:
                        yield _wire.completion(body)
    finally:
        response.close()
    if not done:
        raise _errors.TransportError(f"the stream from {response.url} ended before the answer did")
