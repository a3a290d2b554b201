import contextlib
from collections.abc import Iterator
from typing import Any

import httpx


class ExpertdError(Exception):
    """Anything that a call to the server can raise."""


class TransportError(ExpertdError):
    """The server could not be reached, went silent, or sent something that is no answer."""


class StatusError(ExpertdError):
    """The server refused or failed the request."""

    def __init__(self, message: str, status: int, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.status, self.param, self.code)


class RequestError(StatusError):
    """The request is at fault. `param` names the field."""


class ServerError(StatusError):
    """The server is at fault."""


class Unavailable(ServerError):
    """The same request may succeed later."""


def from_body(error: dict[str, Any], status: int | None = None) -> StatusError:
    """An error inside a stream comes without a status."""
    status = status or (503 if error.get("code") == "unavailable" else 500)
    kind = Unavailable if status == 503 else ServerError if status >= 500 else RequestError
    return kind(str(error.get("message")), status, error.get("param"), error.get("code"))


def from_response(response: httpx.Response) -> StatusError:
    try:
        error = response.json()["error"]
        return from_body({"message": error} if isinstance(error, str) else error, response.status_code)
    except (ValueError, LookupError, TypeError, AttributeError):  # a proxy's page
        return from_body(
            {"message": f"HTTP {response.status_code}: {response.text[:200]}"}, response.status_code
        )


@contextlib.contextmanager
def translated(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise TransportError(f"no answer from {url}: {str(error) or type(error).__name__}") from error
    except (ValueError, KeyError) as error:
        raise TransportError(f"{url} did not answer as expertd does: {error}") from error
