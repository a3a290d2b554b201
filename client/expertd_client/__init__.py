"""The Python client for expertd."""

from expertd_client._async_client import AsyncClient
from expertd_client._client import Client
from expertd_client._errors import (
    AuthenticationError,
    BatchError,
    ExpertdError,
    RateLimited,
    RequestError,
    ServerError,
    StatusError,
    Timeout,
    TransportError,
    Unavailable,
)
from expertd_client._layer import AsyncLayer, Layer
from expertd_client._stream import AsyncStream, Stream
from expertd_client._types import (
    Choice,
    Cluster,
    Completion,
    Expert,
    LayerInfo,
    Logprob,
    Model,
    Options,
    Port,
    Router,
    ToolCall,
    Usage,
    Worker,
)

__all__ = [
    "AsyncClient",
    "AsyncLayer",
    "AsyncStream",
    "AuthenticationError",
    "BatchError",
    "Choice",
    "Client",
    "Cluster",
    "Completion",
    "Expert",
    "ExpertdError",
    "Layer",
    "LayerInfo",
    "Logprob",
    "Model",
    "Options",
    "Port",
    "RateLimited",
    "RequestError",
    "Router",
    "ServerError",
    "StatusError",
    "Stream",
    "Timeout",
    "ToolCall",
    "TransportError",
    "Unavailable",
    "Usage",
    "Worker",
]
