"""Asks NVIDIA's driver which GPUs there are, without importing torch or making a context on any."""

import ctypes
import functools
import logging
from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple
from uuid import UUID

log = logging.getLogger("expertd")
# CUdevice_attribute
_PROCESSORS, _MEMORY_KILOHERTZ, _BUS_BITS, _MAJOR, _MINOR = 16, 36, 37, 75, 76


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
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_describe(driver, index) for index in range(count.value)]


def imagined_gpus(memories: Sequence[int]) -> list[Gpu]:
    return [Gpu(f"cuda:{n}", "imagined", str(n), (9, 0), memory, 0, 0) for n, memory in enumerate(memories)]


def free_gpu_memory(gpu: Gpu) -> int:
    """Asks NVML, which needs no context either. Where that cannot say, the card is taken to be empty."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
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
