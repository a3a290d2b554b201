"""Turns one generation's tokens into text, reasoning and tool calls."""

from dataclasses import dataclass, field
from typing import NamedTuple

from expertd.api.generation.detokenizer import Detokenizer, StopChecker
from expertd.api.generation.request import GenerationRequest, Prompt
from expertd.api.generation.tokenizer import Tokenizer
from expertd.api.parsers import Arguments, Content, Event, Reasoning, ToolCallStart
from expertd_protos import router_pb2

FINISH_REASONS = {router_pb2.FINISH_STOP: "stop", router_pb2.FINISH_LENGTH: "length"}


class Token(NamedTuple):
    id: int
    offset: int  # in its choice's text
    score: router_pb2.Score | None
    route: router_pb2.Route | None = None


@dataclass
class Delta:
    """An increment of one choice. A whole choice is the sum of its deltas."""

    index: int
    events: list[Event] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    # These two are filled only for a request that asks for log-probabilities or experts.
    echoed: list[Token] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None  # stop, length or tool_calls
    stop: str | None = None  # the stop string that ended it

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Content))

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Reasoning))

    def extend(self, later: "Delta") -> None:
        for event in later.events:
            last = self.events[-1] if self.events else None
            if isinstance(event, Content | Reasoning | Arguments) and isinstance(last, type(event)):
                self.events[-1] = type(event)(last.text + event.text)
            else:
                self.events.append(event)
        self.token_ids += later.token_ids
        self.echoed += later.echoed
        self.tokens += later.tokens
        self.finish_reason, self.stop = later.finish_reason, later.stop


class OutputProcessor:
    """Detokenizes and parses one choice. Stop strings apply to content, not reasoning or tool calls."""

    def __init__(self, tokenizer: Tokenizer, request: GenerationRequest, index: int) -> None:
        self.index = index
        self.outputs = 0
        self.prompt: Prompt = request.prompts[index // request.n]
        self.last_token_time = 0.0
        self._tokenizer = tokenizer
        self._echo = request.echo
        self._wants_details = request.logprobs is not None or request.return_experts
        self._parser = self.prompt.parser() if self.prompt.parser else None
        self._hidden = tokenizer.hidden_in_chat if self._parser else tokenizer.special
        starts_text = bool(self._parser or self.prompt.grammar)
        self._text = Detokenizer(skip_leading_space=starts_text and tokenizer.adds_leading_space)
        self._stops = StopChecker(request.stop)
        self._min_tokens = request.min_tokens
        self._called = False

    def process(self, output: router_pb2.Output) -> Delta:
        delta = Delta(self.index)
        piece = b""
        last = bool(output.finish)
        self.outputs += 1
        if self._echo and self.outputs == 1:
            delta.events = [Content(self.prompt.text)]
            delta.echoed = self._echoed(output) if self._wants_details else []
        if output.HasField("token"):
            delta.token_ids.append(output.token)
            if self._wants_details:
                delta.tokens.append(self._generated(output))
            if output.finish != router_pb2.FINISH_STOP and output.token not in self._hidden:
                piece = self._tokenizer.piece(output.token)
        text = self._text.push(piece, last=last)
        truncated = output.finish == router_pb2.FINISH_LENGTH
        events: list[Event] = (
            self._parser.push(text, last=last, truncated=truncated) if self._parser else [Content(text)]
        )
        delta.events += self._until_stop(events, last)
        delta.stop = self._stops.found
        delta.finish_reason = "stop" if delta.stop else FINISH_REASONS.get(output.finish)
        if delta.finish_reason == "stop" and self._called:
            delta.finish_reason = "tool_calls"
        return delta

    def _generated(self, output: router_pb2.Output) -> Token:
        score = output.score if output.HasField("score") else None
        route = output.route if output.HasField("route") else None
        return Token(output.token, len(self.prompt.text) + self._text.length, score, route)

    def _echoed(self, output: router_pb2.Output) -> list[Token]:
        prompt, count = self.prompt, len(self.prompt.tokens)
        scores = [None, *output.prompt_scores] if output.prompt_scores else [None] * count
        routes: list[router_pb2.Route | None] = [*output.prompt_routes] or [None] * count
        return list(map(Token, prompt.tokens, prompt.offsets, scores, routes))

    def _until_stop(self, events: list[Event], last: bool) -> list[Event]:
        """Cuts the events at a stop string. Any event but content releases the text held back."""
        kept: list[Event] = []
        for event in [*events, None] if last else events:
            if not isinstance(event, Content):
                text = self._stops.flush()
            else:
                text = self._stops.push(event.text) if self.outputs > self._min_tokens else event.text
            if text:
                kept.append(Content(text))
            if self._stops.found:
                break
            if event and not isinstance(event, Content):
                kept.append(event)
                self._called |= isinstance(event, ToolCallStart)
        return kept
