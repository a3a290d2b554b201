from collections.abc import Sequence
from typing import Any, TypedDict

from pydantic import BaseModel


class Options(TypedDict, total=False):
    """How to generate. The server's defaults apply to what is left out."""

    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    n: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    # Give each token's log-probability, and this many of the best.
    logprobs: int | None
    return_token_ids: bool | None


class Logprob(BaseModel):
    token: str
    logprob: float | None  # None for the first token of an echoed prompt
    top: dict[str, float]


class Choice(BaseModel):
    index: int
    text: str
    finish_reason: str | None
    logprobs: list[Logprob] | None
    token_ids: list[int] | None


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Completion(BaseModel):
    """An answer, or a chunk of a streamed one. A stream's last chunk has the usage and no choice."""

    id: str
    model: str
    choices: list[Choice]
    usage: Usage | None

    @property
    def text(self) -> str:
        """That of the choice with index 0."""
        return "".join(choice.text for choice in self.choices if choice.index == 0)


class Model(BaseModel):
    id: str
    max_model_len: int


class Router(BaseModel):
    pid: int
    host: str
    device: str
    running: int
    waiting: int
    kv_blocks: int
    kv_blocks_used: int
    steps: int
    preemptions: int
    id: str = ""
    address: str = ""
    ready: bool = True
    draining: bool = False
    worker_failovers: int = 0
    placements: int = 0
    layer_calls: int = 0


class Worker(BaseModel):
    id: str
    pid: int
    host: str
    device: str
    link: str
    state: str
    experts: int
    resident_experts: int
    resident_bytes: int
    rows: int
    hits: int
    misses: int
    capacity: int
    budget_bytes: int
    pinned_bytes: int
    evictions: int
    loaded_bytes: int
    cold_bytes: int
    stalled_seconds: float
    rebalancer: str = ""
    round_trips: int = 0
    round_trip_seconds: float = 0.0


class Expert(BaseModel):
    layer: int
    expert: int
    workers: list[str]
    tier: str
    rows: int
    load: float


class Port(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    optional: bool = False


class LayerInfo(BaseModel):
    name: str
    platform: str  # the kind of layer, such as soft-moe or tutel
    inputs: list[Port]
    outputs: list[Port]
    parameters: dict[str, Any]  # its settings


class Cluster(BaseModel):
    ready: bool
    detail: str
    routers: list[Router]
    workers: list[Worker]
