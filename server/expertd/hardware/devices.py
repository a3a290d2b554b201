"""Sets a process up on its device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from expertd.hardware import host
from expertd.hardware.gpus import Gpu, free_gpu_memory, usable_gpus
from expertd.hardware.topology import DeviceLayout, Location, arrange
from expertd.runtime.errors import ExpertdError
from expertd_kernels import Kernels


def _gpus_for(devices: Sequence[str]) -> list[Gpu]:
    """A process that keeps to the CPU never loads the driver."""
    return [] if set(devices) == {"cpu"} else usable_gpus()


def arrange_here(
    asked: Sequence[str], workers: int | None, kernels: str, imagined: list[Gpu] | None = None
) -> DeviceLayout:
    if kernels == "cpu":
        if set(asked) - {"cpu"}:
            raise ExpertdError("--kernels cpu cannot run on a GPU")
        asked = asked or ["cpu"]
    if imagined is not None:
        return arrange(imagined, asked, workers)
    return arrange(_gpus_for(asked), asked, workers, os.environ.get("CUDA_VISIBLE_DEVICES"))


def free_memory(devices: Sequence[str]) -> dict[str, int]:
    """The bytes that these devices have free, and the host's as `cpu`."""
    on_gpus = {gpu.device: free_gpu_memory(gpu) for gpu in _gpus_for(devices) if gpu.device in devices}
    return on_gpus | {"cpu": host.free_memory()}


@dataclass(frozen=True)
class Device:
    device: str
    kernels: str  # auto, cpu or triton
    threads: int | None
    # Numbers a host's workers, so that their main threads are pinned to different cores. The first shares
    # the router's, and would delay its posts to the others; so the router posts to it last.
    seat: int = 0

    def location(self) -> Location:
        gpus = _gpus_for([self.device])
        return Location(host.locality(), next((gpu.uuid for gpu in gpus if gpu.device == self.device), ""))

    def load(self) -> Kernels:
        return self._load_cpu() if self.device == "cpu" and self.kernels != "triton" else self._load_triton()

    def _load_cpu(self) -> Kernels:
        """By default every process on a host has a thread for each core, since they mostly take turns."""
        from expertd_kernels.cpu import CpuKernels

        cores = sorted(os.sched_getaffinity(0))
        threads, first = self.threads or host.usable_cores(), self.seat % len(cores)
        return CpuKernels(threads, cores[first:] + cores[:first] if threads == len(cores) else [])

    def _load_triton(self) -> Kernels:
        os.environ["TRITON_INTERPRET"] = str(int(self.device == "cpu"))
        try:
            from expertd_kernels.triton import TritonKernels
        except ModuleNotFoundError as error:
            raise ExpertdError(f"the Triton kernels need the package {error.name}; install it") from error
        try:
            return TritonKernels(self.device)
        except RuntimeError as error:
            raise ExpertdError(f"cannot use {self.device}: {error}") from error
