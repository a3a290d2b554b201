"""Lets processes that all see a host's GPUs take one each, as the replicas of a compose service must."""

import fcntl
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from expertd.hardware.gpus import Gpu
from expertd.hardware.topology import fastest_first
from expertd.runtime.errors import ExpertdError

log = logging.getLogger("expertd")


def claim_device(folder: Path, gpus: Sequence[Gpu]) -> str:
    """The fastest GPU that nobody has, or else the CPU. The claim is a lock, which ends with the process."""
    for gpu in fastest_first(gpus):
        try:
            descriptor = os.open(folder / f"gpu-{gpu.uuid}", os.O_CREAT | os.O_RDONLY, 0o644)
        except OSError as error:
            raise ExpertdError(f"cannot claim a GPU in {folder}: {error.strerror}") from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
        else:
            log.info("claimed %s (%s)", gpu.device, gpu.name)
            return gpu.device
    log.warning("of %d visible GPUs none is free, so this process falls back to the CPU", len(gpus))
    return "cpu"
