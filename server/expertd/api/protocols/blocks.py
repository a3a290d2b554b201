"""An answer as blocks, each opened, filled and closed in turn. Responses and messages have that shape."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from expertd.api.generation.job import Job
from expertd.api.generation.output_processor import Delta
from expertd.api.http.transport import KEEP_ALIVE, Json, named_event
from expertd.api.parsers import Arguments, Content, Event, Reasoning, ToolCallStart

_KINDS = {Reasoning: "reasoning", Content: "text", ToolCallStart: "call", Arguments: "call"}


@dataclass
class OutputBlock:
    index: int
    kind: str  # reasoning, text or call
    name: str = ""
    call_id: str = ""
    parts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockWriter(ABC):
    """Writes the response of a job with one choice as a sequence of blocks."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._blocks = list[OutputBlock]()
        self._latest: Delta | None = None
        self._opened = False

    @abstractmethod
    def summary(self) -> Json:
        """Returns the whole response so far."""

    @abstractmethod
    def on_start(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_block_start(self, block: OutputBlock) -> Iterator[Json]: ...

    @abstractmethod
    def on_block_delta(self, block: OutputBlock, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def on_block_end(self, block: OutputBlock) -> Iterator[Json]: ...

    @abstractmethod
    def on_end(self) -> Iterator[Json]: ...

    def encode(self, content: Json) -> bytes:
        return named_event(content)

    def response(self, choices: list[Delta]) -> Json:
        self.events(choices[0])
        return self.summary()

    def events(self, delta: Delta) -> bytes:
        return b"".join(map(self.encode, self._advance(delta)))

    def ending(self) -> bytes:
        return b"".join(map(self.encode, self.on_end()))

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    @property
    def _finish_reason(self) -> str | None:
        return self._latest.finish_reason if self._latest else None

    def _opening(self) -> Iterator[Json]:
        if not self._opened:
            self._opened = True
            yield from self.on_start()

    def _advance(self, delta: Delta) -> Iterator[Json]:
        yield from self._opening()
        for event in delta.events:
            yield from self._add(event)
        self._latest = delta
        if delta.finish_reason and self._blocks:
            yield from self.on_block_end(self._blocks[-1])

    def _add(self, event: Event) -> Iterator[Json]:
        blocks, kind = self._blocks, _KINDS[type(event)]
        if isinstance(event, ToolCallStart) or not blocks or blocks[-1].kind != kind:
            if blocks:
                yield from self.on_block_end(blocks[-1])
            block = OutputBlock(len(blocks), kind)
            if isinstance(event, ToolCallStart):
                block.name, block.call_id = event.name, self._job.served.tokenizer.format.call_id()
            blocks.append(block)
            yield from self.on_block_start(block)
        if not isinstance(event, ToolCallStart):
            blocks[-1].parts.append(event.text)
            yield from self.on_block_delta(blocks[-1], event.text)
