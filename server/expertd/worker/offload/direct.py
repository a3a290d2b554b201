"""Reads a checkpoint past the page cache, for when that has no room for the offloaded experts."""

import copy
import errno
import os
import threading
import weakref

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint, Shard
from expertd_kernels import Host
from expertd_kernels.memory import reserve

_BLOCK, _BUFFER_BYTES = 4096, 2 << 20
_own = threading.local()


class _DirectShard(Shard):
    """A direct read must start and end on a block, and tensors do not. So it goes through a buffer."""

    def __init__(self, shard: Shard) -> None:
        self.path, self._shard = shard.path, shard
        self.fd = os.open(f"/proc/self/fd/{shard.fd}", os.O_RDONLY | os.O_DIRECT)
        weakref.finalize(self, os.close, self.fd)
        os.preadv(self.fd, [_buffer()[:_BLOCK].data], 0)  # some file systems refuse only now

    def read(self, offset: int, into: Host) -> None:
        buffer, done = _buffer(), 0
        try:
            while done < len(into):
                skipped = (offset + done) % _BLOCK
                wanted = min(skipped + len(into) - done, len(buffer))
                count = os.preadv(
                    self.fd, [buffer[: wanted + -wanted % _BLOCK].data], offset + done - skipped
                )
                if (count := min(count, wanted) - skipped) <= 0:
                    break
                into[done : done + count] = buffer[skipped : skipped + count]
                done += count
        except OSError as error:
            raise ExpertdError(f"cannot read {self.path}: {error.strerror}") from error
        self._shard.check_unchanged()
        if done < len(into):
            raise ExpertdError(f"{self.path} is truncated; download it again")


def _buffer() -> Host:
    if not hasattr(_own, "buffer"):
        _own.buffer = reserve(_BUFFER_BYTES, huge_pages=True)
    buffer: Host = _own.buffer
    return buffer


def reopen_direct(checkpoint: Checkpoint) -> Checkpoint | None:
    """None if its file system has no direct reads."""
    direct = copy.copy(checkpoint)
    try:
        direct.shards = list(map(_DirectShard, checkpoint.shards))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise ExpertdError(f"cannot read {checkpoint.path}: {error.strerror}") from error
        return None
    return direct
