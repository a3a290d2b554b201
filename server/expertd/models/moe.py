"""The seam between a model and its experts."""

from collections.abc import Callable, Generator
from typing import NamedTuple, Protocol

from expertd_kernels import Array, Kernels

# A forward pass that pauses while its experts compute, and returns its hidden states.
Forward = Generator[None, None, Array]


class Pending(Protocol):
    def result(self, into: Array | None = None, scale: float = 1.0) -> Array:
        """`y[T, O]`: the weighted sum of each token's experts, in the order of `ids`.

        With `into`, it adds `scale * y` to that and returns it, which saves a GPU a launch.
        """


def added(kernels: Kernels, y: Array, into: Array | None, scale: float) -> Array:
    """What `Pending.result` returns, given its `y`."""
    if into is None:
        return y
    kernels.add(into, y, scale)
    return into


class Deferred(NamedTuple):
    """A `Pending` whose work is in a function."""

    collect: Callable[[Array | None, float], Array]

    def result(self, into: Array | None = None, scale: float = 1.0) -> Array:
        return self.collect(into, scale)


class Experts(Protocol):
    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        """Starts the experts `ids[T, k]` on `x[T, D]`. Id -1 means dropped. One call is open at a time."""
