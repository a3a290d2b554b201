"""Sets the calling thread's NUMA memory policy, without libnuma."""

import ctypes
import logging
import platform
from collections.abc import Sequence

log = logging.getLogger("expertd.hardware")
_SYSTEM_CALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}  # get_mempolicy and set_mempolicy
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3
_WORD_BITS = 64


def interleave_memory(nodes: Sequence[int]) -> None:
    """Deals the new pages of this thread, and of those that it starts, over these nodes.

    A full node spills to any other. A policy that the process was started with, as by numactl, stays.
    """
    if not nodes or not (calls := _SYSTEM_CALLS.get(platform.machine())):
        return
    get_policy, set_policy = map(ctypes.c_long, calls)
    syscall = ctypes.CDLL(None).syscall
    mode, zero = ctypes.c_int(), ctypes.c_ulong()
    if syscall(get_policy, ctypes.byref(mode), None, zero, None, zero) == 0 and mode.value != _MPOL_DEFAULT:
        return
    mask = (ctypes.c_uint64 * (max(nodes) // _WORD_BITS + 1))()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    bits = ctypes.c_ulong(len(mask) * _WORD_BITS + 1)  # The kernel reads one bit fewer than it is told.
    if syscall(set_policy, ctypes.c_long(_MPOL_INTERLEAVE), mask, bits):
        log.warning(
            "the system refuses to interleave this process's memory over its NUMA nodes, so its weights may "
            "all lie on one; in a container, add the capability SYS_NICE"
        )
