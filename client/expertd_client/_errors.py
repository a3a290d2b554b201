"""The error tree, and how answers and httpx's errors map to it."""

import contextlib
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from expertd_client._types import Completion


class ExpertdError(Exception):
    """Anything that a call to the server can raise."""


class TransportError(ExpertdError):
    """The server could not be reached, went silent, or sent something that is no answer."""


class Timeout(TransportError):
    """The server was silent for longer than the client's `timeout`."""


class StatusError(ExpertdError):
    """The server refused or failed the request."""

    retry_after: float | None = None  # seconds, from the Retry-After header

    def __init__(self, message: str, status: int, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.status, self.param, self.code), self.__dict__


class RequestError(StatusError):
    """The request is at fault. `param` names the field."""


class AuthenticationError(RequestError):
    """The API key is missing or wrong."""


class RateLimited(RequestError):
    """The server's queue is full."""


class ServerError(StatusError):
    """The server is at fault."""


class Unavailable(ServerError):
    """The same request may succeed later."""


class BatchError(ExpertdError):
    """Some of a batch failed. `results` has each answer or error in order; `errors` is by index."""

    def __init__(self, results: list[Completion | ExpertdError]) -> None:
        super().__init__(results)
        self.results = results
        self.errors = {index: one for index, one in enumerate(results) if isinstance(one, ExpertdError)}

    def __str__(self) -> str:
        index, error = next(iter(self.errors.items()))
        return f"{len(self.errors)} of {len(self.results)} requests failed, first at index {index}: {error}"


_KINDS: dict[int, type[StatusError]] = {401: AuthenticationError, 429: RateLimited, 503: Unavailable}


def from_body(error: dict[str, Any] | str, status: int | None = None) -> StatusError:
    """An error inside a stream comes without a status."""
    fields = {"message": error} if isinstance(error, str) else error
    status = status or (503 if fields.get("code") == "unavailable" else 500)
    kind = _KINDS.get(status, ServerError if status >= 500 else RequestError)
    return kind(str(fields.get("message")), status, fields.get("param"), fields.get("code"))


def from_response(response: httpx.Response) -> StatusError:
    try:
        error = from_body(response.json()["error"], response.status_code)
    except (ValueError, LookupError, TypeError, AttributeError):  # a proxy's page
        error = from_body(f"HTTP {response.status_code}: {response.text[:200]}", response.status_code)
    error.retry_after = parse_retry_after(response.headers.get("Retry-After", ""), time.time())
    return error


def parse_retry_after(retry_after: str, now: float) -> float | None:
    """Returns the seconds to wait. The header holds either seconds or a date."""
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - now)
    return None


@contextlib.contextmanager
def translated(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException as error:
        raise Timeout(f"no answer from {url}: timed out") from error
    except httpx.HTTPError as error:
        raise TransportError(f"no answer from {url}: {str(error) or type(error).__name__}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TransportError(f"{url} did not answer as expertd does: {error}") from error
