"""The seam between a model and its experts."""

from typing import Protocol

from expertd_kernels import Array


class Pending(Protocol):
    def result(self) -> Array:
        """`y[T, O]`: the weighted sum of each token's experts, in the order of `ids`."""


class Experts(Protocol):
    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        """Starts the experts `ids[T, k]` on `x[T, D]`. Id -1 means dropped. One call is open at a time."""
