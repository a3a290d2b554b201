"""Host memory that costs nothing until it is written."""

import contextlib
import mmap

import numpy as np

from expertd_kernels.weights import Host

HUGE_PAGE = 2 << 20
_MAP_NORESERVE = 0x4000  # Python names it from 3.13 on.


def reserve(size: int, *, huge_pages: bool) -> Host:
    """`size` zero bytes. Huge pages stream faster, but are committed 2 MiB at a time."""
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    with contextlib.suppress(OSError):  # The system may have been built without huge pages.
        region.madvise(mmap.MADV_NOHUGEPAGE)
        if huge_pages and size >= HUGE_PAGE:
            region.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return memory[start : start + size]


def release(memory: Host) -> None:
    """Gives the whole pages of a slice of reserved memory back to the system."""
    whole = memory.base
    assert isinstance(whole, np.ndarray) and isinstance(whole.base, memoryview)
    region = whole.base.obj
    assert isinstance(region, mmap.mmap)
    offset = memory.ctypes.data - whole.ctypes.data
    start, end = offset + -offset % mmap.PAGESIZE, (offset + memory.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        region.madvise(mmap.MADV_DONTNEED, start, end - start)
