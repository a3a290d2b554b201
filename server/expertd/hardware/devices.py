"""Sets a process up on its device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

from expertd.config.groups import NodeConfig
from expertd.hardware import host
from expertd.hardware.claims import claim_device
from expertd.hardware.cpu_affinity import interleaved_nodes, pinned_cpus
from expertd.hardware.gpus import Gpu, free_gpu_memory, usable_gpus
from expertd.hardware.numa import interleave_memory
from expertd.hardware.topology import DeviceLayout, Location, arrange
from expertd.runtime.errors import DeviceFailed, ExpertdError
from expertd_kernels import Host, Kernels

if TYPE_CHECKING:
    from torch import Tensor


def _gpus_for(devices: Sequence[str]) -> list[Gpu]:
    """A process that keeps to the CPU never loads the driver."""
    return [] if set(devices) == {"cpu"} else usable_gpus()


def arrange_here(
    asked: Sequence[str],
    workers: int | None,
    kernels: str,
    imagined: list[Gpu] | None = None,
    routers: int = 1,
    nodes: int = 1,
) -> DeviceLayout:
    if kernels == "cpu":
        if set(asked) - {"cpu"}:
            raise ExpertdError("--kernels cpu cannot run on a GPU")
        asked = asked or ["cpu"]
    if imagined is not None:
        return arrange(imagined, asked, workers, routers=routers, nodes=nodes)
    return arrange(_gpus_for(asked), asked, workers, os.environ.get("CUDA_VISIBLE_DEVICES"), routers, nodes)


def free_memory(devices: Sequence[str]) -> dict[str, int]:
    """The bytes that these devices have free, and the host's as `cpu`."""
    on_gpus = {gpu.device: free_gpu_memory(gpu) for gpu in _gpus_for(devices) if gpu.device in devices}
    return on_gpus | {"cpu": host.free_memory()}


def check_device(kernels: Kernels) -> None:
    """For after any failure. A CUDA fault, such as an illegal address, spoils every later call."""
    try:
        kernels.download(kernels.zeros(1, 1))
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise DeviceFailed(f"{kernels.device} has failed: {str(error).splitlines()[0]}") from error


@dataclass(frozen=True)
class Device:
    name: str
    kernels: str  # auto, cpu or triton
    threads: int | None
    # Keeps apart the main threads of workers that share cores, and likewise those of routers. The first
    # worker shares the first router's, and would delay its posts to the others; so a router posts to it last.
    core_offset: int = 0

    @classmethod
    def select(cls, config: NodeConfig) -> Self:
        if config.device and config.claim_gpu:
            raise ExpertdError("give --device or --claim-gpu, not both")
        asked = claim_device(config.claim_gpu, usable_gpus()) if config.claim_gpu else config.device
        (name,) = arrange_here([asked] if asked else [], None, config.kernels).routers
        return cls(name, config.kernels, config.threads, config.core_offset)

    def location(self) -> Location:
        """Ask before the kernels first run, since they pin their caller."""
        uuid = next((gpu.uuid for gpu in _gpus_for([self.name]) if gpu.device == self.name), "")
        return Location(host.locality(), uuid, frozenset(os.sched_getaffinity(0)))

    def load_kernels(self) -> Kernels:
        """Callers see arrays and matrices as opaque, and give each implementation only its own."""
        if self.name == "cpu" and self.kernels != "triton":
            return cast(Kernels, self._load_cpu())
        return cast(Kernels, self._load_triton())

    def _load_cpu(self) -> Kernels[Host, Any]:
        """By default a process has a thread for each physical core that it may run on."""
        from expertd_kernels.cpu import CpuKernels

        topology = host.cpu_topology()
        threads = self.threads or topology.default_threads
        kernels = CpuKernels(threads, pinned_cpus(topology, threads, self.core_offset))
        # The helper threads have started, so their scratch memory stays on their own nodes.
        interleave_memory(interleaved_nodes(topology, threads))
        return kernels

    def _load_triton(self) -> "Kernels[Tensor, Any]":
        os.environ["TRITON_INTERPRET"] = str(int(self.name == "cpu"))
        try:
            from expertd_kernels.triton import TritonKernels
        except ModuleNotFoundError as error:
            raise ExpertdError(f"the Triton kernels need the package {error.name}; install it") from error
        try:
            return TritonKernels(self.name)
        except RuntimeError as error:
            raise ExpertdError(f"cannot use {self.name}: {error}") from error
