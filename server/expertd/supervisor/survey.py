"""The hardware that a server would start on."""

from collections.abc import Sequence

from expertd.hardware.devices import arrange_here, free_memory
from expertd.hardware.gpus import imagined_gpus
from expertd.hardware.topology import HostState


def survey(
    devices: Sequence[str], workers: int | None, kernels: str, ram: int | None, cards: list[int] | None
) -> HostState:
    """`ram` and `cards`, if given, are imagined sizes that replace this host's."""
    imagined = None if cards is None else imagined_gpus(cards)
    layout = arrange_here(devices, workers, kernels, imagined)
    if imagined is None:
        free = free_memory([layout.router, *layout.workers])
    else:
        free = {gpu.device: gpu.memory for gpu in imagined} | free_memory(["cpu"])
    return HostState(layout, free if ram is None else free | {"cpu": ram})
