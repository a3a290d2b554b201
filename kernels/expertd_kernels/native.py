"""What only the C++ kernels can do. This module imports without them, as a bare checkout must."""

from typing import TYPE_CHECKING, cast

from expertd_kernels.interface import Expert
from expertd_kernels.weights import Weight

if TYPE_CHECKING:
    from expertd_kernels.cpu import CpuKernels


def native(kernels: object) -> "CpuKernels | None":
    return cast("CpuKernels", kernels) if hasattr(kernels, "repack") else None


def repacked(kernels: object, weight: Weight) -> Weight:
    """For weights that stay in memory, and whose values nothing but these kernels will read."""
    return cpu.repack(weight) if (cpu := native(kernels)) else weight


def repacked_expert(kernels: object, expert: Expert) -> Expert:
    """Matrices that share their values stay as they are, since each would reorder them again."""
    gate, up, down = expert
    if len({id(one.values) for one in expert if one}) < 2 + bool(gate):
        return expert
    return Expert(gate and repacked(kernels, gate), repacked(kernels, up), repacked(kernels, down))
