"""The contract between the speculator and a source of drafts that cost next to nothing."""

from typing import NamedTuple, Protocol

from expertd.router.engine.sequence import Sequence


class Draft(NamedTuple):
    tokens: list[int]
    # The drafter's guess at each token's chance, if those before it are right. A drafter uses only a few
    # distinct values, since an acceptance rate is measured for each.
    confidences: list[float]


class Drafter(Protocol):
    def propose(self, sequence: Sequence, most: int) -> Draft:
        """Guesses up to `most` of the tokens after the sequence's. It is not asked at every step."""
