"""Which process runs on which device, and which link joins two of them. Pure functions."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from expertd.hardware.gpus import Gpu
from expertd.runtime.errors import ExpertdError

_OLDEST = (8, 0)  # the first with bfloat16 tensor cores
_MIN_CPU_WORKERS = 2


class DeviceLayout(NamedTuple):
    """The device of each router, and of each worker process. Routers are all on GPUs, or all on the CPU."""

    routers: tuple[str, ...]
    workers: tuple[str, ...]

    @property
    def devices(self) -> tuple[str, ...]:
        return self.routers + self.workers

    @property
    def local_workers(self) -> int:
        return sum(has_local_worker(router, len(self.workers)) for router in self.routers)


class HostState(NamedTuple):
    """What a supervisor saw before it started anything."""

    layout: DeviceLayout
    free: dict[str, int]  # the bytes of each device

    @classmethod
    def parse(cls, text: str) -> "HostState":
        (routers, workers), free = json.loads(text)
        return cls(DeviceLayout(tuple(routers), tuple(workers)), free)

    def __str__(self) -> str:
        return json.dumps(self)


class Location(NamedTuple):
    """Where a process runs."""

    locality: str  # equal for processes that can share memory
    gpu: str = ""  # its UUID, since two containers may both call their own card cuda:0
    cores: frozenset[int] = frozenset()  # those that it may run on, if that is known

    @property
    def processor(self) -> str:
        """An id that is equal for processes on one GPU, or on one host's cores, in whichever containers.

        Workers with separate cores of a host still share its memory, so they are timed in turn, and by
        default get no replicas.
        """
        return self.gpu or self.locality.partition(" ")[0]

    def competes_with(self, other: "Location") -> bool:
        """Whether one computes more slowly while the other does."""
        if self.processor != other.processor:
            return False
        return bool(self.gpu or not self.cores or not other.cores or self.cores & other.cores)


def has_local_worker(router: str, workers: int) -> bool:
    """NCCL refuses two ranks on one GPU, so the router's own GPU is used from inside its process."""
    return router != "cpu" or workers == 0


def worker_name(index: int) -> str:
    """Names a worker that `expertd serve` starts, and its replacements. The routers' own come first."""
    return f"worker-{index}"


def router_name(index: int, routers: int) -> str:
    """Names a router that `expertd serve` starts, in its plan and its log."""
    return "router" if routers == 1 else f"router {index}"


def fastest_first(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Leaves out those that are too old."""
    usable = [gpu for gpu in gpus if gpu.capability >= _OLDEST]
    return sorted(usable, key=lambda gpu: (gpu.bandwidth, gpu.processors, gpu.memory), reverse=True)


def arrange(
    gpus: Sequence[Gpu],
    asked: Sequence[str] = (),
    workers: int | None = None,
    visible: str | None = None,
    routers: int = 1,
    nodes: int = 1,
) -> DeviceLayout:
    """Routers take the first devices asked for, or the fastest GPUs. Further workers get the CPU.

    `gpus` are those that CUDA_VISIBLE_DEVICES leaves, and `visible` is its value. A CPU host gets a worker
    for each of its NUMA `nodes`.
    """
    _check(gpus, asked, visible)
    devices = list(asked) or [gpu.device for gpu in fastest_first(gpus)]
    if set(devices) <= {"cpu"}:
        devices += ["cpu"] * (routers - len(devices))
    first, others = devices[:routers], devices[routers:]
    if len(first) < routers:
        found = "--devices names" if asked else "this host has"
        raise ExpertdError(f"--routers {routers} needs a GPU for each, but {found} only {', '.join(first)}")
    # A router without a local worker would find no holder of the experts that are placed on another's.
    if "cpu" in first and set(first) != {"cpu"}:
        raise ExpertdError(f"the routers must be all on GPUs or all on the CPU, not on {', '.join(first)}")
    if workers is None:
        workers = len(others) or (max(nodes, _MIN_CPU_WORKERS) if "cpu" in first else 0)
    if workers < len(asked) - routers:
        whose = "router's" if routers == 1 else "routers'"
        raise ExpertdError(f"--devices names {len(others)} after the {whose}, but --workers is {workers}")
    return DeviceLayout(tuple(first), tuple([*others, *["cpu"] * workers][:workers]))


def choose_link(asked: str, router: Location, worker: Location) -> str:
    two_gpus = bool(router.gpu and worker.gpu) and router.gpu != worker.gpu
    same_host = router.locality == worker.locality
    if asked == "auto":
        return "nccl" if two_gpus else "shm" if same_host and not (router.gpu or worker.gpu) else "gloo"
    if asked == "shm" and not same_host:
        raise ExpertdError("shm needs one host and one network namespace; start the router with --link auto")
    if asked == "nccl" and not two_gpus:
        raise ExpertdError("nccl needs the router and the worker on two different GPUs; use --link auto")
    return asked


def _check(gpus: Sequence[Gpu], asked: Sequence[str], visible: str | None) -> None:
    known = {gpu.device: gpu for gpu in gpus}
    for device in (device for device in asked if device != "cpu"):
        if device not in known:
            mask = "" if visible is None else f" (counted within CUDA_VISIBLE_DEVICES={visible})"
            raise ExpertdError(f"there is no {device}; the devices are {', '.join([*known, 'cpu'])}{mask}")
        if known[device].capability < _OLDEST:
            raise ExpertdError(f"{device} ({known[device].name}) is too old: the kernels need sm_80 or later")
        if asked.count(device) > 1:
            raise ExpertdError(f"{device} is named twice; a GPU takes one process")
