"""The link between processes on one host: shared memory, and a socket that carries the headers.

The memory is a memfd, passed over the socket. It has no name, so it cannot outlive the two processes,
and the size of /dev/shm does not limit it. A share that does not fit comes with a larger one.

Each end handles the first call of a size here, and binds that frame. Its native end takes the later ones.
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

from expertd.links.base import (
    HEADER_BYTES,
    KEPT_VIEWS,
    SUMS_OFFERED,
    Endpoint,
    Executor,
    Header,
    LinkError,
    Version,
    wrong_reply,
)
from expertd.links.frames import Frame, FrameLayout, RouterFrames, answer
from expertd.links.store import RENDEZVOUS_TIMEOUT, RendezvousStore
from expertd.weights.experts import aligned
from expertd_kernels import Host, WeightedShare
from expertd_kernels.fixed_point import fixed_point_for
from expertd_kernels.native import native as native_kernels

_FIRST_BYTES = 1 << 20
_MOST_NATIVE_PAIRS = 512
_FD = struct.Struct("i")
_ROOM_FOR_AN_FD = socket.CMSG_LEN(_FD.size)


class _Memory:
    """It holds a call's request, and then its reply."""

    def __init__(self, fd: int | None = None) -> None:
        memory = np.frombuffer(b"" if fd is None else mmap.mmap(fd, 0), np.uint8)
        self.frame = lru_cache(KEPT_VIEWS)(partial(_frame_in, memory))


def _frame_in(memory: Host, layout: FrameLayout) -> Frame | None:
    """Returns None for a call that does not fit."""
    return layout.views(memory, memory[aligned(layout.request_bytes) :])


def _shut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class ShmLink:
    kind, on_host, deferred = "shm", True, False

    def __init__(self, store: RendezvousStore, epoch: int, endpoint: Endpoint) -> None:
        self._memory = _Memory()
        self._posted: tuple[Frame, WeightedShare] | None = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        weakref.finalize(self, self._socket.close)  # not in `abort`: another thread may be using it
        try:
            self._socket.connect(store.get("socket"))
            self._socket.send(store.get("secret"))
        except OSError as error:
            raise LinkError(f"cannot reach the worker's socket: {error.strerror}") from error
        self._frames = RouterFrames(endpoint, epoch, sums=store.has(SUMS_OFFERED))
        cpu = native_kernels(endpoint.kernels)
        self._native = cpu.router_end(self._socket.fileno(), epoch, endpoint.shapes) if cpu else None
        store.on_close(self.abort)

    def post(self, layer: int, share: WeightedShare, narrow: bool) -> None:
        try:
            if not (self._native and self._native.post(layer, share, narrow)):
                self._post_unbound(layer, share, narrow)
        except OSError as error:
            raise LinkError(str(error)) from error

    def _post_unbound(self, layer: int, share: WeightedShare, narrow: bool) -> None:
        native = self._native
        if native:
            self._frames.header = self._frames.header._replace(call=native.call)
            native.call += 1
        layout, fresh = self._frames.next(layer, share, narrow), None
        header = self._frames.header
        try:
            while not (frame := self._memory.frame(layout)):
                size = aligned(layout.request_bytes) + layout.pairs * layout.reply_row_bytes
                fresh = os.memfd_create("expertd-link", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
                os.ftruncate(fresh, max(2 * size, _FIRST_BYTES))
                fcntl.fcntl(fresh, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
                self._memory = _Memory(fresh)
                if native:
                    native.unbind()
            self._frames.write(frame, share, narrow)
            self._posted = frame, share
            if fresh is None:
                self._socket.send(header.pack())
            else:
                socket.send_fds(self._socket, [header.pack()], [fresh])
            if native and _suits_native_ends(layout):
                native.bind(layout, frame)
        finally:
            if fresh is not None:
                os.close(fresh)

    def collect(self) -> Host:
        posted, self._posted = self._posted, None
        try:
            if posted:
                return self._frames.read(*posted, self._socket.recv(HEADER_BYTES))
            reply = self._native.collect() if self._native else None
        except OSError as error:
            raise LinkError(str(error)) from error
        if reply is None:
            raise LinkError("the share was not sent")
        if isinstance(reply, bytes):
            raise wrong_reply(reply)
        return reply

    def abort(self) -> None:
        _shut(self._socket)


def serve(store: RendezvousStore, epoch: int, executor: Executor) -> None:
    """Runs the worker's end. It ends by raising."""
    with _accept(store) as connection:
        header, memory, fixed = Header.before_first(epoch), _Memory(), fixed_point_for(executor.kernels)
        native = executor.native.end(connection.fileno(), epoch) if executor.native else None
        while True:
            if native and not executor.wants_every_call:
                native.call = header.call
                native.serve()
                header = header._replace(call=native.call)
            data, attached, _, _ = connection.recvmsg(HEADER_BYTES + 1, _ROOM_FOR_AN_FD)
            if attached:
                memory = _map(*_FD.unpack(attached[0][2]))
                if native:
                    native.unbind()
            header = header.read_next(data, executor.shapes)
            if not (frame := memory.frame(layout := FrameLayout.of(header, executor.shapes[header.layer]))):
                raise LinkError(f"{header} does not fit the shared memory")
            connection.send(answer(executor, fixed, header, frame).pack())
            if native and _suits_native_ends(layout):
                native.bind(layout, frame)


def _suits_native_ends(layout: FrameLayout) -> bool:
    """A large call gains nothing there, and would leave a worker with scratch memory of its size."""
    return layout.version != Version.PAIRS and layout.pairs <= _MOST_NATIVE_PAIRS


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
