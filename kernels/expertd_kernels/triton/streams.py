"""Streams, events, pinned memory and asynchronous copies: all that offload asks of CUDA.

Where there is no GPU, each copy is done at once and each event has already happened.
"""

import contextlib
import logging
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from expertd_kernels.memory import reserve
from expertd_kernels.weights import Host

log = logging.getLogger(__name__)
_PORTABLE = 1  # cudaHostRegisterPortable
# torch hands out 32 streams of each priority in turn. At this one, no link or capture gets the same stream.
_PRIORITY = -1


class StreamEvent(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


def cuda_for(device: torch.device) -> Any:
    return torch.cuda if device.type == "cuda" else None


class CopyStream:
    """Copies in order, beside the kernels."""

    def __init__(self, cuda: Any, device: torch.device) -> None:
        self._cuda = cuda
        self._stream = cuda.Stream(device, priority=_PRIORITY) if cuda else None

    def copy(
        self, target: Tensor | Host, source: Tensor | Host, *after: StreamEvent | None
    ) -> StreamEvent | None:
        """Queues a copy of as many bytes as both have. Neither may change or be freed until its event."""
        size = min(len(target), len(source))
        target, source = (_as_tensor(memory[:size]) for memory in (target, source))
        if not self._cuda:
            target.copy_(source)
            return None
        assert self._stream
        for event in filter(None, after):
            self._stream.wait_event(event)
        with self._cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        done: StreamEvent = self._stream.record_event()
        return done

    def synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()


class DeviceStreams:
    """One device's streams. Kernels run on the calling thread's current stream."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._cuda = cuda_for(self._device)
        self.bind_thread()
        self._copy_streams: list[CopyStream] = []

    def bind_thread(self) -> None:
        """A thread starts on GPU 0, and its first CUDA call would create a context there."""
        if self._cuda:
            self._cuda.set_device(self._device)

    def copy_stream(self) -> CopyStream:
        self._copy_streams.append(CopyStream(self._cuda, self._device))
        return self._copy_streams[-1]

    def after_kernels(self) -> StreamEvent | None:
        """An event that follows every kernel that has been launched."""
        return self._cuda.current_stream(self._device).record_event() if self._cuda else None

    def kernels_wait_for(self, event: StreamEvent | None) -> None:
        """Holds later kernels back until the event. The host goes on."""
        if event:
            self._cuda.current_stream(self._device).wait_event(event)

    def device_memory(self, size: int) -> Tensor:
        """Kernels that are still queued may be using it, so a copy into it follows `after_kernels`."""
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def release_device_memory(self) -> None:
        """Returns freed memory to the system. It waits for the device, and no graph may be under capture."""
        if self._cuda:
            self._cuda.empty_cache()

    def pinned_memory(self, size: int) -> Host:
        """Registered where it lies, since torch's pinned allocator rounds sizes up and never frees."""
        memory = reserve(size, huge_pages=True)
        if not self._cuda:
            return memory
        if error := int(self._cuda.cudart().cudaHostRegister(memory.ctypes.data, size, _PORTABLE)):
            log.warning("cannot pin host memory (CUDA error %d), so copies from it are slower", error)
            with contextlib.suppress(
                RuntimeError
            ):  # The next kernel launch reports that error, and clears it.
                torch.ones(1, device=self._device)
        else:  # Every view refers to the base, which is finalised before its pages are unmapped.
            weakref.finalize(memory.base, self._unregister, memory.ctypes.data).atexit = False
        return memory

    def _unregister(self, address: int) -> None:
        with self._cuda.device(self._device):  # The garbage collector may call this on any thread.
            for stream in self._copy_streams:
                stream.synchronize()
            self._cuda.check_error(self._cuda.cudart().cudaHostUnregister(address))


def synchronize(event: StreamEvent | None) -> None:
    if event and not event.query():
        event.synchronize()


def _as_tensor(memory: Tensor | Host) -> Tensor:
    return memory if isinstance(memory, Tensor) else torch.from_numpy(memory)
