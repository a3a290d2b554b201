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
from expertd_client._layer import Layer
from expertd_client._stream import Stream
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
    "Layer",
    "LayerInfo",
    "Logprob",
    "Model",
    "Options",
    "Port",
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
