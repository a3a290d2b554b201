"""What the rest of a worker asks of the place that its experts are read from."""

import contextlib
from collections.abc import Collection, Hashable, Iterable
from contextlib import AbstractContextManager

from expertd.weights.experts import ExpertId


class ExpertSupply:
    """That of a whole checkpoint, which has every expert at all times. `FetchCache` is the other."""

    fetched_bytes = 0
    disk_bytes = 0

    @property
    def share(self) -> Collection[ExpertId]:
        """Those that it keeps, if the others would have to be fetched."""
        return ()

    @property
    def progress(self) -> Hashable:
        """It changes for as long as a fetch is not stalled."""
        return None

    def assign(self, placed: Collection[ExpertId]) -> None:
        """These are now the worker's share, and those that it had inherited are not."""

    def stock(self, keys: Iterable[ExpertId]) -> None:
        """Gets as many of these as it may keep, so that reading them will not wait."""

    def holding(self, keys: Iterable[ExpertId], *, for_call: bool = False) -> AbstractContextManager[None]:
        """These can be read within the block. Those that a call needs join the worker's share."""
        return contextlib.nullcontext()
