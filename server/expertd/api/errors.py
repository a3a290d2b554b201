"""Every failure as a body of OpenAI's shape, or under /v2 of the Open Inference Protocol's."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from expertd.api.schema import GenerationBody
from expertd.api.transport import encode, is_inference


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def invalid(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param, code)


def unavailable(reason: str) -> ApiError:
    return ApiError(503, f"The server cannot take requests now: {reason}.", code="unavailable")


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, exception: Exception) -> Response:
        error = _translate(exception)
        headers = {"Retry-After": "1"} if error.status == 503 else getattr(exception, "headers", None)
        body = {"error": error.message} if is_inference(request.scope) else error.body
        return Response(encode(body), error.status, headers, "application/json")

    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)


def _translate(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if not isinstance(error, RequestValidationError):
        return ApiError(500, "The server failed; its log says why.")
    first = error.errors()[0]
    path = first["loc"][1:]
    if first["type"] == "json_invalid":
        return ApiError(400, f"The body is not valid JSON: {first['ctx']['error']} at character {path[0]}.")
    if not path:
        return ApiError(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    if first["type"] == "extra_forbidden":
        neutral = " or ".join(encode(value).decode() for value in GenerationBody.neutral.get(param, ()))
        problem = (
            f"this server supports only the value {neutral}" if neutral else "this server does not support it"
        )
        return invalid(param, problem, "unsupported_parameter")
    return invalid(param, first["msg"].removeprefix("Value error, "))
