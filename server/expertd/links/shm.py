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
import weakref
from typing import NamedTuple

import numpy as np

from expertd.links.base import HEADER_BYTES, Computer, Header, LinkError, Side
from expertd.links.mailbox import MEETING_SECONDS, Mailbox
from expertd_kernels import Array, ExpertShape, Host, Share

_FIRST_BYTES = 1 << 20


class _Layout(NamedTuple):
    """Byte offsets of a call's arrays: `x[R, D]` at 0, then `pairs[2, P]`, then `out[P, O]`."""

    pairs: int
    out: int
    end: int

    @classmethod
    def of(cls, header: Header, shape: ExpertShape) -> "_Layout":
        pairs = 4 * header.rows * shape.width
        out = (pairs + 8 * header.pairs + 63) & -64
        return cls(pairs, out, out + 4 * header.pairs * shape.out_width)

    def views(self, memory: mmap.mmap, header: Header, shape: ExpertShape) -> tuple[Host, Host, Host]:
        return (
            np.ndarray((header.rows, shape.width), np.float32, memory),
            np.ndarray((2, header.pairs), np.int32, memory, self.pairs),
            np.ndarray((header.pairs, shape.out_width), np.float32, memory, self.out),
        )


def _shut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class ShmLink:
    kind, on_host, deferred = "shm", True, False

    def __init__(self, mailbox: Mailbox, epoch: int, side: Side) -> None:
        self._kernels, self._shapes = side.kernels, side.shapes
        self._header = Header.before_first(epoch)
        self._memory: mmap.mmap | None = None
        self._out: Host = np.empty((0, 0), np.float32)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        weakref.finalize(self, self._socket.close)  # not in `abort`: another thread may be using it
        try:
            self._socket.connect(mailbox.get("socket"))
            self._socket.send(mailbox.get("secret"))
        except OSError as error:
            raise LinkError(f"cannot reach the worker's socket: {error.strerror}") from error

    def post(self, layer: int, share: Share) -> None:
        header = self._header = self._header.next(layer, share)
        shape = self._shapes[layer]
        layout, fresh = _Layout.of(header, shape), None
        try:
            if self._memory is None or len(self._memory) < layout.end:
                fresh = os.memfd_create("expertd-link", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
                os.ftruncate(fresh, max(2 * layout.end, _FIRST_BYTES))
                fcntl.fcntl(fresh, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
                self._memory = mmap.mmap(fresh, 0)
            x, pairs, self._out = layout.views(self._memory, header, shape)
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


def serve(mailbox: Mailbox, epoch: int, computer: Computer) -> None:
    """The worker's end. It ends by raising."""
    with _accept(mailbox) as connection:
        header, memory = Header.before_first(epoch), None
        while True:
            data, fds, _, _ = socket.recv_fds(connection, HEADER_BYTES + 1, 1)
            if fds:
                memory = _map(fds[0])
            header = header.read_next(data, computer.shapes)
            shape = computer.shapes[header.layer]
            layout = _Layout.of(header, shape)
            if memory is None or len(memory) < layout.end:
                raise LinkError(f"{header} does not fit the shared memory")
            x, pairs, out = layout.views(memory, header, shape)
            computer.compute(header.layer, Share(computer.kernels.upload(x), pairs), out)
            connection.send(data)


def _accept(mailbox: Mailbox) -> socket.socket:
    """Any local process can connect to an abstract socket, so the router shows a secret."""
    name, secret = f"\0expertd-{secrets.token_hex(8)}".encode(), secrets.token_bytes(16)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(name)
        listener.listen()
        listener.settimeout(MEETING_SECONDS)
        mailbox.on_close(lambda: _shut(listener))
        mailbox.put("socket", name)
        mailbox.put("secret", secret)
        connection, _ = listener.accept()
    mailbox.on_close(lambda: _shut(connection))
    if not secrets.compare_digest(connection.recv(len(secret)), secret):
        connection.close()
        raise LinkError("something other than the router connected")
    return connection


def _map(fd: int) -> mmap.mmap:
    try:
        if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise LinkError("the shared memory could shrink while in use")
        return mmap.mmap(fd, 0)
    finally:
        os.close(fd)
