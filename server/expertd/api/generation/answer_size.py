"""Bounds what one JSON body or event holds, since choices, echoes and log-probabilities multiply."""

from expertd.api.generation.request import GenerationRequest
from expertd.api.http.errors import ApiError

_MAX_BYTES = 150 << 20
# The memory that each takes, until it has been sent.
_TOKEN_BYTES, _LOGPROB_BYTES, _ROUTE_BYTES = 48, 480, 4096


def check_answer_size(request: GenerationRequest, tokens: int) -> int:
    """Returns it in bytes. `tokens` counts those that are echoed too."""
    logprobs = 0 if request.logprobs is None else 1 + request.logprobs
    each = _TOKEN_BYTES + logprobs * _LOGPROB_BYTES + (_ROUTE_BYTES if request.return_experts else 0)
    if tokens * each > _MAX_BYTES:
        message = (
            f"With these options, at most {_MAX_BYTES // each} tokens can be sent in one piece. "
            "Ask for fewer tokens, choices or top log-probabilities, or stream the answer."
        )
        raise ApiError(400, message, code="answer_too_large")
    return tokens * each
