"""CUDA graphs. Where a step needs the host, its graph is cut into pieces, with calls between them."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import ClassVar, Protocol

import torch

from expertd_kernels.triton import device as gpu


class Piece(Protocol):
    """The work that this thread launches between `begin` and `end`. It runs only in `replay`."""

    def begin(self) -> None: ...

    def end(self) -> None: ...

    def replay(self) -> None: ...


class CudaPiece:
    """All share one pool of memory, so what one leaves there lasts only until another graph is replayed."""

    _captured: ClassVar[weakref.WeakSet[torch.cuda.CUDAGraph]] = weakref.WeakSet()

    def __init__(self, device: torch.device) -> None:
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.stream(_capture_stream(device))

    def begin(self) -> None:
        neighbour = next(iter(self._captured), None)  # a pool ends with its last graph
        if neighbour is None:
            torch.cuda.empty_cache()  # which torch cannot do if memory runs out during a capture
        self._pool = neighbour.pool() if neighbour else torch.cuda.graph_pool_handle()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._stream)
            # Other threads go on loading experts, and NCCL launches from a thread of its own.
            self._graph.capture_begin(self._pool, "thread_local")
            self._on_stream = stack.pop_all()

    def end(self) -> None:
        with self._on_stream:
            try:
                self._graph.capture_end()
            except RuntimeError:
                self._abandon_pool()
                raise
        self._captured.add(self._graph)

    def replay(self) -> None:
        self._graph.replay()

    def _abandon_pool(self) -> None:
        """Before 2.13, torch's allocator takes a failed capture to go on forever, and frees nothing more."""
        self._captured.clear()
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)  # noqa: SLF001
            torch._C._cuda_releasePool(torch.cuda.current_device(), self._pool)  # noqa: SLF001


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands out each priority's 32 streams in turn. Nothing else takes this priority."""
    return torch.cuda.Stream(device, priority=-2)


# By the type of device. Tests add one that records.
PIECES: dict[str, Callable[[torch.device], Piece]] = {"cuda": CudaPiece}


class PiecewiseGraph:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls: list[Callable[[], None]] = []
        self._open: Piece | None = None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # to destroy another graph would spoil the capture
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(gpu.without_host())
            stack.callback(self._end)
            self._begin()
            yield

    def call_host(self, work: Callable[[], None]) -> None:
        self._end()
        self._calls.append(work)
        self._begin()

    def replay(self) -> None:
        for call in self._calls:
            call()

    def close(self) -> None:
        self._calls.clear()

    def _begin(self) -> None:
        piece = PIECES[self._device.type](self._device)
        piece.begin()
        self._open = piece

    def _end(self) -> None:
        piece, self._open = self._open, None
        if piece:
            piece.end()
            self._calls.append(piece.replay)
