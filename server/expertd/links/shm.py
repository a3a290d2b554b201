"""The link between processes on one host: shared memory, and a socket that carries the headers.

The memory is a memfd, passed over the socket. It has no name, so it cannot outlive the two processes,
and the size of /dev/shm does not limit it. A share that does not fit comes with a larger one.
"""

import contextlib
import fcntl
import mmap
import os
import secrets
import socket
import struct
import weakref
from functools import lru_cache, partial

import numpy as np

from expertd.links.base import HEADER_BYTES, KEPT_VIEWS, Endpoint, Executor, Header, LinkError
from expertd.links.store import RENDEZVOUS_TIMEOUT, RendezvousStore
from expertd.weights.experts import aligned
from expertd_kernels import AnyShare, Array, ExpertShape, Host, Share

_FIRST_BYTES = 1 << 20
_FD = struct.Struct("i")
_ROOM_FOR_AN_FD = socket.CMSG_LEN(_FD.size)


class _Memory:
    """It holds a call's arrays: `x[R, D]`, then `pairs[2, P]`, then `out[P, O]`."""

    def __init__(self, fd: int | None = None) -> None:
        self._views = lru_cache(KEPT_VIEWS)(partial(_views, b"" if fd is None else mmap.mmap(fd, 0)))

    def views(self, header: Header, shape: ExpertShape) -> tuple[Host, Host, Host] | None:
        """Returns None for a call that does not fit."""
        return self._views(header.rows, header.pairs, shape.hidden_size, shape.output_size)


def _offsets(rows: int, pairs: int, hidden_size: int, output_size: int) -> tuple[int, int, int]:
    """The byte offsets of `pairs`, of `out`, and of the end."""
    out = aligned(4 * rows * hidden_size + 8 * pairs)
    return 4 * rows * hidden_size, out, out + 4 * pairs * output_size


def _views(
    memory: mmap.mmap | bytes, rows: int, pairs: int, hidden_size: int, output_size: int
) -> tuple[Host, Host, Host] | None:
    pairs_at, out_at, end = _offsets(rows, pairs, hidden_size, output_size)
    if end > len(memory):
        return None
    return (
        np.ndarray((rows, hidden_size), np.float32, memory),
        np.ndarray((2, pairs), np.int32, memory, pairs_at),
        np.ndarray((pairs, output_size), np.float32, memory, out_at),
    )


def _shut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class ShmLink:
    kind, on_host, deferred = "shm", True, False

    def __init__(self, store: RendezvousStore, epoch: int, endpoint: Endpoint) -> None:
        self._kernels, self._shapes = endpoint.kernels, endpoint.shapes
        self._header = Header.before_first(epoch)
        self._memory = _Memory()
        self._out: Host = np.empty((0, 0), np.float32)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        weakref.finalize(self, self._socket.close)  # not in `abort`: another thread may be using it
        try:
            self._socket.connect(store.get("socket"))
            self._socket.send(store.get("secret"))
        except OSError as error:
            raise LinkError(f"cannot reach the worker's socket: {error.strerror}") from error
        store.on_close(self.abort)

    def post(self, layer: int, share: AnyShare) -> None:
        header = self._header = self._header.next(layer, share)
        shape, fresh = self._shapes[layer], None
        try:
            while not (views := self._memory.views(header, shape)):
                *_, size = _offsets(header.rows, header.pairs, shape.hidden_size, shape.output_size)
                fresh = os.memfd_create("expertd-link", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
                os.ftruncate(fresh, max(2 * size, _FIRST_BYTES))
                fcntl.fcntl(fresh, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
                self._memory = _Memory(fresh)
            x, pairs, self._out = views
            x[:], pairs[:] = self._kernels.download(share.x), share.pairs
            if fresh is None:
                self._socket.send(header.pack())
            else:
                socket.send_fds(self._socket, [header.pack()], [fresh])
        except OSError as error:
            raise LinkError(str(error)) from error
        finally:
            if fresh is not None:
                os.close(fresh)

    def collect(self) -> Array:
        try:
            self._header.check_reply(self._socket.recv(HEADER_BYTES))
        except OSError as error:
            raise LinkError(str(error)) from error
        return self._kernels.upload(self._out)

    def abort(self) -> None:
        _shut(self._socket)


def serve(store: RendezvousStore, epoch: int, executor: Executor) -> None:
    """Runs the worker's end. It ends by raising."""
    with _accept(store) as connection:
        header, memory = Header.before_first(epoch), _Memory()
        while True:
            data, attached, _, _ = connection.recvmsg(HEADER_BYTES + 1, _ROOM_FOR_AN_FD)
            if attached:
                memory = _map(*_FD.unpack(attached[0][2]))
            header = header.read_next(data, executor.shapes)
            if not (views := memory.views(header, executor.shapes[header.layer])):
                raise LinkError(f"{header} does not fit the shared memory")
            x, pairs, out = views
            executor.compute(header.layer, Share(executor.kernels.upload(x), pairs), out)
            connection.send(data)


def _accept(store: RendezvousStore) -> socket.socket:
    """Any local process can connect to an abstract socket, so the router shows a secret."""
    name, secret = f"\0expertd-{secrets.token_hex(8)}".encode(), secrets.token_bytes(16)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(name)
        listener.listen()
        listener.settimeout(RENDEZVOUS_TIMEOUT)
        store.on_close(lambda: _shut(listener))
        store.put("socket", name)
        store.put("secret", secret)
        connection, _ = listener.accept()
    store.on_close(lambda: _shut(connection))
    if not secrets.compare_digest(connection.recv(len(secret)), secret):
        connection.close()
        raise LinkError("something other than the router connected")
    return connection


def _map(fd: int) -> _Memory:
    try:
        if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise LinkError("the shared memory could shrink while in use")
        return _Memory(fd)
    finally:
        os.close(fd)
