"""The Python client for expertd."""

from expertd_client._client import Client
from expertd_client._errors import (
    ExpertdError,
    RequestError,
    ServerError,
    StatusError,
    TransportError,
    Unavailable,
)
from expertd_client._stream import Stream
from expertd_client._types import (
    Choice,
    Cluster,
    Completion,
    Expert,
    Logprob,
    Model,
    Options,
    Router,
    Usage,
    Worker,
)

__all__ = [
    "Choice",
    "Client",
    "Cluster",
    "Completion",
    "Expert",
    "ExpertdError",
    "Logprob",
    "Model",
    "Options",
    "RequestError",
    "Router",
    "ServerError",
    "StatusError",
    "Stream",
    "TransportError",
    "Unavailable",
    "Usage",
    "Worker",
]
