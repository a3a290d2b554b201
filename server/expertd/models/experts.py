"""The seam between a model and its experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

from expertd.models.checkpoint import Region
from expertd_kernels import Activation, Array, Expert, ExpertShape, Format, Weight

# (layer, expert)
ExpertId: TypeAlias = tuple[int, int]
# The most bytes of offloaded experts that are computed at once, unless one alone is larger.
WAVE_BYTES = 48 << 20


class ExpertRegions(NamedTuple):
    gate: Region | None
    up: Region
    down: Region
    gate_bias: Region | None = None
    up_bias: Region | None = None
    down_bias: Region | None = None

    def bind(self, matrix: Callable[[Region], Any], bias: Callable[[Region], Any]) -> Expert:
        """Given how to come by each tensor."""

        def weight(values: Region, offsets: Region | None) -> Weight:
            return Weight(matrix(values), values.format, bias(offsets) if offsets else None)

        gate = weight(self.gate, self.gate_bias) if self.gate else None
        return Expert(gate, weight(self.up, self.up_bias), weight(self.down, self.down_bias))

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
    def readable_in_place(self) -> bool:
        """Whether the CPU kernels can compute an expert straight from its file."""
        return not any(region and region.strides for expert in self.experts for region in expert[:3])

    @cached_property
    def shape(self) -> ExpertShape:
        gate, up, down, *_ = self.experts[0]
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
