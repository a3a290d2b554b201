"""The seam between a model and its experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

from expertd.models.checkpoint import Region
from expertd_kernels import Activation, Array, ExpertShape, Format

# (layer, expert)
ExpertId: TypeAlias = tuple[int, int]
# The most bytes of offloaded experts that are computed at once, unless one alone is larger.
WAVE_BYTES = 48 << 20


class ExpertRegions(NamedTuple):
    gate: Region | None
    up: Region
    down: Region

    @property
    def nbytes(self) -> int:
        return sum(region.nbytes for region in self if region)


@dataclass(frozen=True)
class ExpertLayer:
    """All that a worker needs to know of one layer's experts."""

    activation: Activation
    experts: tuple[ExpertRegions, ...]

    @property
    def format(self) -> Format:
        return self.experts[0].up.format

    @cached_property
    def shape(self) -> ExpertShape:
        gate, up, down = self.experts[0]
        inner, width = up.shape
        return ExpertShape(len(self.experts), width, inner, down.shape[0], gate is not None, self.activation)


def aligned(size: int) -> int:
    return (size + 63) & -64


def slot_bytes(layers: Sequence[ExpertLayer]) -> int:
    """Room for any of these experts."""
    return max(sum(aligned(r.nbytes) for r in expert if r) for layer in layers for expert in layer.experts)


class Pending(Protocol):
    def result(self) -> Array:
        """`y[T, O]`: the weighted sum of each token's experts, in the order of `ids`."""


class Experts(Protocol):
    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        """Starts the experts `ids[T, k]` on `x[T, D]`. Id -1 means dropped. One call is open at a time."""

    def confirm(self) -> None:
        """Ends a step. A result on a GPU arrives later than its call returns; this raises if one did not."""
