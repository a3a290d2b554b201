"""Where each expert's tensors lie in a checkpoint. This is all that a worker knows of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from expertd.weights.checkpoint import Region
from expertd_kernels import Activation, Clamp, Expert, ExpertShape, Format, Scaling, Weight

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
    gate_scales: Region | None = None
    up_scales: Region | None = None
    down_scales: Region | None = None

    def bind(self, matrix: Callable[[Region], Any], small: Callable[[Region], Any]) -> Expert:
        """`matrix` gives a matrix's values, and `small` those of a bias or of scales, as stored."""

        def usable(region: Region) -> Any:
            values = small(region)
            narrow = isinstance(values, np.ndarray) and region.format in (Format.FLOAT16, Format.BFLOAT16)
            return region.format.widen(values) if narrow else values

        def weight(values: Region, bias: Region | None, scales: Region | None) -> Weight:
            scaling = Scaling(usable(scales), scales.block) if scales else None
            return Weight(
                matrix(values), values.format, usable(bias) if bias else None, scaling, values.columns
            )

        return Expert(
            weight(self.gate, self.gate_bias, self.gate_scales) if self.gate else None,
            weight(self.up, self.up_bias, self.up_scales),
            weight(self.down, self.down_bias, self.down_scales),
        )

    @property
    def nbytes(self) -> int:
        return sum(region.nbytes for region in self if region)


@dataclass(frozen=True)
class ExpertLayer:
    """All that a worker needs to know of one layer's experts."""

    activation: Activation
    experts: tuple[ExpertRegions, ...]
    clamp: Clamp | None = None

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
        intermediate_size, hidden_size, scales = (
            up.shape[0],
            up.columns or up.shape[1] * up.format.packing,
            self.experts[0].up_scales,
        )
        sizes = len(self.experts), hidden_size, intermediate_size, down.shape[0]
        return ExpertShape(
            *sizes, gate is not None, self.activation, self.clamp, scales.block if scales else None
        )


def aligned(size: int) -> int:
    return (size + 63) & -64


def slot_bytes(layers: Sequence[ExpertLayer]) -> int:
    """The size of a slot that holds any of these experts."""
    return max(sum(aligned(r.nbytes) for r in expert if r) for layer in layers for expert in layer.experts)


def expert_ids(counts: Sequence[int]) -> list[ExpertId]:
    """Lists every expert, layer after layer, given each layer's number of them."""
    return [(layer, expert) for layer, count in enumerate(counts) for expert in range(count)]
