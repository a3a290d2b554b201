"""Asks NVIDIA's driver which GPUs there are, without importing torch or making a context on any."""

import contextlib
import ctypes
import functools
import logging
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

log = logging.getLogger("expertd")
# CUdevice_attribute
_PROCESSORS, _MEMORY_KILOHERTZ, _BUS_BITS, _MAJOR, _MINOR = 16, 36, 37, 75, 76
_DRIVER, _NVML = "libcuda.so.1", "libnvidia-ml.so.1"
# GKE mounts the driver here, and does not tell the dynamic loader.
_MOUNTED_DRIVER = Path("/usr/local/nvidia/lib64")
_CONTROL_DEVICE = Path("/dev/nvidiactl")


class Gpu(NamedTuple):
    device: str  # as torch names it: counted after CUDA_VISIBLE_DEVICES, which the driver applies
    name: str
    uuid: str
    capability: tuple[int, int]
    memory: int
    bandwidth: int  # bytes a second
    processors: int


@functools.cache
def usable_gpus() -> list[Gpu]:
    gpus = visible_gpus()
    if gpus and version("torch").endswith("+cpu"):
        log.warning("this host has a GPU, but the installed torch is a CPU build, so the GPU is not used")
        return []
    return gpus


def visible_gpus() -> list[Gpu]:
    """Where a GPU is expected and none is found, it logs why."""
    try:
        driver = _load_driver()
    except OSError as error:
        if _expects_gpu():
            log.warning(
                "no GPU is used, since NVIDIA's driver cannot be loaded (%s); give the container a GPU, "
                "or add the driver's folder to LD_LIBRARY_PATH",
                error,
            )
        return []
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        if _expects_gpu():
            log.warning("no GPU is used, since NVIDIA's driver reports %s", _error_name(driver, status))
        return []
    return [_describe(driver, index) for index in range(count.value)]


def _expects_gpu() -> bool:
    """Images that are made for GPUs, as ours is, set NVIDIA_DRIVER_CAPABILITIES."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and ("NVIDIA_DRIVER_CAPABILITIES" in os.environ or _CONTROL_DEVICE.exists())


def _load_driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_DRIVER)
    except OSError:
        if not (_MOUNTED_DRIVER / _DRIVER).exists():
            raise
    # Triton links against the folders in this variable, and child processes load from them.
    folders = os.environ.get("LD_LIBRARY_PATH"), str(_MOUNTED_DRIVER)
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    # In this process torch and NCCL ask for these by name, and get the ones that are already loaded.
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(_MOUNTED_DRIVER / _NVML))
    return ctypes.CDLL(str(_MOUNTED_DRIVER / _DRIVER))


def _error_name(driver: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    driver.cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {status}"


def imagined_gpus(memories: Sequence[int]) -> list[Gpu]:
    return [Gpu(f"cuda:{n}", "imagined", str(n), (9, 0), memory, 0, 0) for n, memory in enumerate(memories)]


def free_gpu_memory(gpu: Gpu) -> int:
    """Asks NVML, which needs no context either. Where that cannot say, the card is taken to be empty."""
    try:
        nvml = ctypes.CDLL(_NVML)
    except OSError:
        return gpu.memory
    handle, total_free_used = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
    failed = (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByUUID(f"GPU-{UUID(gpu.uuid)}".encode(), ctypes.byref(handle))
        or nvml.nvmlDeviceGetMemoryInfo(handle, total_free_used)
    )
    return gpu.memory if failed else min(int(total_free_used[1]), gpu.memory)


def _describe(driver: ctypes.CDLL, index: int) -> Gpu:
    handle, memory = ctypes.c_int(), ctypes.c_size_t()
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.byref(handle), index)
    driver.cuDeviceGetName(name, len(name), handle)
    driver.cuDeviceGetUuid_v2(uuid, handle)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, handle)
        return value.value

    return Gpu(
        device=f"cuda:{index}",
        name=name.value.decode(),
        uuid=uuid.raw.hex(),
        capability=(attribute(_MAJOR), attribute(_MINOR)),
        memory=memory.value,
        bandwidth=2 * attribute(_MEMORY_KILOHERTZ) * 1000 * attribute(_BUS_BITS) // 8,
        processors=attribute(_PROCESSORS),
    )
