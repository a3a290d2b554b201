"""Where each expert's tensors lie in a checkpoint. This is all that a worker knows of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from expertd.weights.regions import Region, StoredMatrix
from expertd_kernels import Activation, AnyClamp, Encoding, Expert, ExpertShape, Format

# (layer, expert)
ExpertId: TypeAlias = tuple[int, int]
# The most bytes of offloaded experts that are computed at once, unless one alone is larger.
WAVE_BYTES = 48 << 20
# Stands for the settings in a model's identity, where released peers compare it, and show it if it differs.
WITH_MTP_HEAD = "'with an MTP head, which --speculate off leaves out'"
_PARTS = StoredMatrix._fields[1:]


class ExpertRegions(NamedTuple):
    gate: StoredMatrix | None
    up: StoredMatrix
    down: StoredMatrix

    @classmethod
    def of(cls, parts: Mapping[str, Region]) -> "ExpertRegions":
        """The inverse of `parts`."""

        def matrix(role: str) -> StoredMatrix:
            return StoredMatrix(parts[role], *(parts.get(f"{role}_{part}") for part in _PARTS))

        return cls(matrix("gate") if "gate" in parts else None, matrix("up"), matrix("down"))

    @property
    def parts(self) -> dict[str, Region]:
        """Each region, under a name such as `up` or `up_scales`. The matrices' values come first."""
        matrices = {role: matrix for role, matrix in zip(self._fields, self, strict=True) if matrix}
        return {role: matrix.values for role, matrix in matrices.items()} | {
            f"{role}_{part}": region
            for part in _PARTS
            for role, matrix in matrices.items()
            if (region := getattr(matrix, part))
        }

    @property
    def regions(self) -> list[Region]:
        return [region for matrix in self if matrix for region in matrix if region]

    @property
    def nbytes(self) -> int:
        return sum(region.nbytes for region in self.regions)

    @property
    def encodings(self) -> list[Encoding]:
        return [(matrix or self.up).encoding for matrix in self]

    def bind(self, large: Callable[[Region], Any], small: Callable[[Region], Any]) -> Expert:
        gate = self.gate.bind(large, small) if self.gate else None
        return Expert(gate, self.up.bind(large, small), self.down.bind(large, small))


@dataclass(frozen=True)
class ExpertLayer:
    """All that a worker needs to know of one layer's experts."""

    activation: Activation
    experts: tuple[ExpertRegions, ...]
    clamp: AnyClamp | None = None
    needs_8_bits: bool = False  # if it is quantised

    @property
    def encodings(self) -> list[Encoding]:
        return self.experts[0].encodings

    @cached_property
    def readable_in_place(self) -> bool:
        """Whether the CPU kernels can compute an expert straight from its file."""
        return all(
            matrix.values.is_contiguous
            and not matrix.zeros
            and (matrix.scales or matrix.values).is_contiguous
            for expert in self.experts
            for matrix in filter(None, expert)
        )

    @cached_property
    def shape(self) -> ExpertShape:
        gate, up, down = self.experts[0]
        intermediate_size, hidden_size = up.shape
        sizes = len(self.experts), hidden_size, intermediate_size, down.shape[0]
        return ExpertShape(*sizes, gate is not None, self.activation, self.clamp)


def quantized_format(format: Format, needs_8_bits: bool) -> Format:
    """A layer's, given that of --quantize."""
    return Format.INT8 if needs_8_bits else format


def aligned(size: int) -> int:
    return (size + 63) & -64


def slot_bytes(layers: Sequence[ExpertLayer]) -> int:
    """The size of a slot that holds any of these experts."""
    return max(sum(aligned(r.nbytes) for r in expert.regions) for layer in layers for expert in layer.experts)


def experts_in_wave(expert_bytes: int) -> int:
    return max(WAVE_BYTES // expert_bytes, 1)


def expert_ids(counts: Sequence[int]) -> list[ExpertId]:
    """Lists every expert, layer after layer, given each layer's number of them."""
    return [(layer, expert) for layer, count in enumerate(counts) for expert in range(count)]
