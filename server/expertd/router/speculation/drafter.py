"""The contract between the speculator and a source of drafts."""

from typing import NamedTuple, Protocol

from expertd.models.moe import Experts
from expertd.router.engine.sequence import Chunk, Sequence
from expertd.router.engine.step import ChunkOutput


class Draft(NamedTuple):
    tokens: list[int]
    # The drafter's guess at each token's chance, if those before it are right. A drafter uses only a few
    # distinct values, since an acceptance rate is measured for each.
    confidences: list[float]


class Drafter(Protocol):
    def propose(self, sequence: Sequence, most: int) -> Draft:
        """Guesses up to `most` of the tokens after the sequence's. It is not asked at every step."""

    def follow(self, chunks: list[Chunk], outputs: list[ChunkOutput], experts: Experts) -> None:
        """For a drafter that runs a model on the outputs' hidden states.

        It ends every step, prefills too, before the sequences take their tokens. A step may be repeated.
        """
        return
