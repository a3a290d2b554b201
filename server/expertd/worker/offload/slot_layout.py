"""How an expert lies in a slot of memory: its tensors one after another, each aligned."""

from collections.abc import Callable, Iterator
from typing import Any

from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertRegions, aligned
from expertd.weights.regions import Region
from expertd_kernels import Expert, Host


def _offsets(regions: ExpertRegions) -> Iterator[tuple[Region, int]]:
    offset = 0
    for region in regions.regions:
        yield region, offset
        offset += aligned(region.nbytes)


def read_into(slot: Host, regions: ExpertRegions, checkpoint: Checkpoint) -> None:
    for region, offset in _offsets(regions):
        checkpoint.read(region, slot[offset:])


def expert_in(slot: Any, regions: ExpertRegions, view: Callable[[Region, Any], Any] = Region.view) -> Expert:
    """`view` gives a matrix its type and shape, where `slot` is not a NumPy array."""
    views = {region: view(region, slot[offset:]) for region, offset in _offsets(regions)}
    return regions.bind(views.__getitem__, views.__getitem__)
