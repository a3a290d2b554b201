"""HTTP errors, and their bodies in each protocol's format."""

from http import HTTPStatus

from fastapi.responses import Response

from expertd.api.http.transport import CLIENT_LEFT, Json, encode, is_oip

_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_REASONS = {status.value: status.name.lower() for status in HTTPStatus} | {CLIENT_LEFT: "client_left"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, reason: str = ""
    ) -> None:
        """`reason` is for the log, where there is no code. Unlike the message, it never quotes the user."""
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code
        self.reason = code or reason or _REASONS.get(status, "")

    @property
    def body(self) -> Json:
        """The body in OpenAI's format."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> Json:
        fallback = "invalid_request_error" if self.status < 500 else "api_error"
        kind = _ANTHROPIC_KINDS.get(self.status, fallback)
        return {"type": "error", "error": self.body["error"] | {"type": kind}}

    def response(self, path: str) -> Response:
        body = self.anthropic_body if path.startswith("/v1/messages") else self.body
        content = encode({"error": self.message} if is_oip(path) else body)
        return Response(content, self.status, _HEADERS.get(self.status), "application/json")


def invalid(param: str, problem: str, code: str | None = None, reason: str = "invalid_field") -> ApiError:
    return ApiError(400, f"{param}: {problem}", param, code, reason)


def unavailable(reason: str) -> ApiError:
    return ApiError(503, f"The server cannot take requests now: {reason}.", code="unavailable")


def unexpected() -> ApiError:
    return ApiError(500, "The server failed; its log says why.")
