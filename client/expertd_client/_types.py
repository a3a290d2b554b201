"""The types of the calls' options and results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, TypeVar

from pydantic import BaseModel

T = TypeVar("T")


class Options(TypedDict, total=False):
    """How to generate. The server's defaults apply to what is left out."""

    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    n: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    # Returns each token's log-probability, and those of this many top tokens.
    logprobs: int | None
    return_token_ids: bool | None
    return_experts: bool | None
    response_format: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    # Merged into the request's body, over all of the above.
    extra_body: Mapping[str, Any] | None


class Logprob(BaseModel):
    token: str
    logprob: float | None  # None for the first token of an echoed prompt
    top: dict[str, float]


class ToolCall(BaseModel):
    """In a stream it comes in pieces with one `index`, of which only the first has the id and the name."""

    index: int
    id: str
    name: str
    arguments: str  # JSON, unless the answer was cut short


class Choice(BaseModel):
    index: int
    text: str
    finish_reason: str | None
    logprobs: list[Logprob] | None
    token_ids: list[int] | None
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    experts: list[list[list[int]]] | None = None  # [token][layer], best first
    prompt_experts: list[list[list[int]]] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in optional.items() if v}


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Completion(BaseModel):
    """An answer, or a chunk of a streamed one. A stream's last chunk has the usage."""

    id: str
    model: str
    choices: list[Choice]
    usage: Usage | None

    @property
    def text(self) -> str:
        """The text of the choice with index 0."""
        return "".join(choice.text for choice in self.choices if choice.index == 0)

    @property
    def reasoning(self) -> str:
        """The reasoning of the choice with index 0."""
        return "".join(choice.reasoning for choice in self.choices if choice.index == 0)

    @classmethod
    def join(cls, chunks: Iterable["Completion"]) -> Self:
        """The answer that a stream's chunks add up to."""
        listed = list(chunks)
        if not listed:
            raise ValueError("there are no chunks to join")
        choices = _by_index(choice for chunk in listed for choice in chunk.choices)
        last = listed[-1]
        return cls(id=last.id, model=last.model, choices=list(map(_whole_choice, choices)), usage=last.usage)


_Piece = TypeVar("_Piece", Choice, ToolCall)


def _by_index(pieces: Iterable[_Piece]) -> list[list[_Piece]]:
    groups: dict[int, list[_Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.index, []).append(piece)
    return [groups[index] for index in sorted(groups)]


def _whole_choice(pieces: list[Choice]) -> Choice:
    calls = _by_index(call for piece in pieces for call in piece.tool_calls)
    return Choice(
        index=pieces[0].index,
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=[
            call[0].model_copy(update={"arguments": "".join(part.arguments for part in call)})
            for call in calls
        ],
        finish_reason=pieces[-1].finish_reason,
        logprobs=_chained(piece.logprobs for piece in pieces),
        token_ids=_chained(piece.token_ids for piece in pieces),
        experts=_chained(piece.experts for piece in pieces),
        prompt_experts=_chained(piece.prompt_experts for piece in pieces),
    )


def _chained(lists: Iterable[list[T] | None]) -> list[T] | None:
    given = [one for one in lists if one is not None]
    return [item for one in given for item in one] if given else None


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
    drafted_tokens: int = 0
    accepted_tokens: int = 0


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
    instruction_set: str = ""
    fetched_bytes: int = 0
    fetch_cache_bytes: int = 0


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
    precision: str = ""

    @property
    def arithmetic(self) -> str:
        """The weights' precision and the workers' instruction sets, as in `bfloat16, avx512 and sm_90`."""
        sets = sorted({worker.instruction_set for worker in self.workers} - {""})
        return ", ".join(filter(None, [self.precision, " and ".join(sets)]))
