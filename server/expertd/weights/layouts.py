"""Reads tensors that a file arranges in another way than the kernels do."""

from collections.abc import Callable

from expertd.weights.regions import Region
from expertd_kernels import Host

# Takes a region, what reads so many of its file's bytes from its offset on, and the tensor to fill.
Layout = Callable[[Region, Callable[[int], Host], Host], None]

LAYOUTS: dict[str, Layout] = {}
