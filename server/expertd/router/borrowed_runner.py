"""Runs one step's chunks through a model borrowed from transformers, one sequence after another."""

from weakref import WeakKeyDictionary

from expertd.models.borrowed.model import BorrowedModel, Past
from expertd.models.experts import Experts
from expertd.router.routes import Routes
from expertd.router.sampler import Result, Sampler
from expertd.router.scheduler import Chunk
from expertd.router.sequence import Sequence


class BorrowedRunner:
    """The scheduler's blocks only count tokens here. Each sequence has a cache of transformers' own."""

    def __init__(self, model: BorrowedModel, experts: Experts, step_tokens: int) -> None:
        self._model, self._experts, self._step_tokens = model, experts, step_tokens
        self._sampler = Sampler(model.kernels)
        self._pasts: WeakKeyDictionary[Sequence, Past] = WeakKeyDictionary()  # gone with their sequences

    def run(self, chunks: list[Chunk]) -> list[Result]:
        for preempted in [sequence for sequence in self._pasts if not sequence.computed]:
            del self._pasts[preempted]
        return [self._run(chunk) for chunk in chunks]

    def _run(self, chunk: Chunk) -> Result:
        sequence, start, end = chunk
        first = min(sequence.unscored.start, end - 1) if sequence.unscored else end - 1
        routes = Routes(self._model.kernels) if sequence.wants_routes else None
        note = routes.note if routes else None
        try:
            past = self._take_past(sequence, start)
            logits = self._model.forward(sequence.tokens[start:end], past, end - first, note)
        finally:
            self._experts.confirm()
        self._pasts[sequence] = past

        result = Result(self._sampler.score_prompt(chunk, lambda a, b: logits[a - first : b - first]))
        if end == len(sequence.tokens) and not sequence.ending:
            self._sampler.sample(logits[-1:], [chunk], [result])
        if routes:
            routes.fill(result, chunk, 0)
        return result

    def _take_past(self, sequence: Sequence, length: int) -> Past:
        """A recurrent state cannot be wound back, so after a step that failed it is computed again."""
        past = self._pasts.pop(sequence, None)
        if past is None or past.length != length:
            past = Past()
            for start in range(0, length, self._step_tokens):
                self._model.forward(sequence.tokens[start : min(start + self._step_tokens, length)], past, 0)
        return past
