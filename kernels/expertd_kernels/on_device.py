"""What kernels on an accelerator add to `Kernels`, so that a decode step needs no help from the host.

Each takes only arrays that are on the device. It launches the same work whatever they hold, so it can be
captured in a graph. Shapes are named as in `interface`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, Protocol

import numpy as np

from expertd_kernels.interface import A, A_co, ExpertTable, Kernels, M, Sampling
from expertd_kernels.weights import Format, Host

_FLOAT32 = np.finfo(np.float32)


class PairMask(NamedTuple, Generic[A_co]):
    """The pairs that one worker computes: those of its own experts, in the rows before the padding."""

    owned: A_co  # int32 [E], 1 or 0
    rows: A_co  # int32 [1]


class RowFrame(NamedTuple, Generic[A_co]):
    """A call's inputs. The last three are views of the first."""

    whole: A_co
    x: A_co
    ids: A_co
    weights: A_co


def frame_parts(rows: int, width: int, top_k: int, format: Format) -> list[int]:
    """The float32 words that a frame's rows, ids and weights take. Each part is aligned to 16 bytes."""
    sizes = rows * width * format.storage.itemsize, 4 * rows * top_k, 4 * rows * top_k
    return [4 * -(-size // 16) for size in sizes]


class Graph(Protocol):
    """Launches that are captured once, with their addresses and sizes, and replayed at the cost of one."""

    def capturing(self) -> AbstractContextManager[None]:
        """Nothing that this thread launches meanwhile is run. An upload or a download raises RuntimeError."""

    def call_host(self, work: Callable[[], None]) -> None:
        """During the capture: each replay is to call `work` at this point."""

    def replay(self) -> None:
        """Arrays that were made during the capture hold its results, until another graph is replayed."""

    def close(self) -> None:
        """Frees it at once. NCCL frees a communicator only after the graphs that use it."""


class DeviceKernels(Kernels[A, M], Protocol[A, M]):
    def new_graph(self) -> Graph | None:
        """None if the device has no graphs."""

    def row_format(self, table: ExpertTable) -> Format:
        """The one that this table's products round their rows to, so that rows can cross in it unharmed."""

    def frame(self, memory: A, rows: int, width: int, top_k: int, format: Format) -> RowFrame[A]:
        """Lays a frame out at the start of float32 `memory`. It launches nothing."""

    def pack(self, x: A, ids: A, weights: A, frame: RowFrame[A]) -> None: ...

    def owned_experts(self, x: A, ids: A, mask: PairMask[A], table: ExpertTable) -> A:
        """Applies the experts `ids[T, k]` to `x[T, D]`, and counts the pairs in the table's tally.

        It gives `[T, k, parts, O]`, whose parts sum to each pair's output. A pair outside the mask gives
        zeros, as does an id outside `[0, E)`. The table must hold the owned experts, and have been flushed.
        """

    def sum_experts(
        self, outputs: A | None, weights: A, sums: A | None, into: A | None = None, scale: float = 1.0
    ) -> A:
        """Weights the `outputs` of `owned_experts`, and adds other workers' `sums[W, T, O]`.

        It returns `scale` times that `[T, O]`, or adds it to `into` and returns that.
        """

    def draw(self, logits: A, settings: A) -> A:
        """As `sample`, in int32 `[T]`. `settings` come from `sampling_settings`."""


def sampling_settings(rows: Sequence[Sampling]) -> Host:
    """float32 `[T, 5]`, in the order of the fields. Rounding keeps a temperature above 0, a draw below 1."""
    exact = np.array(rows, np.float64).reshape(-1, len(Sampling._fields))
    temperature, top_k, _, draw, _ = exact.T
    temperature[temperature > 0] = temperature[temperature > 0].clip(_FLOAT32.tiny, _FLOAT32.max)
    top_k[:] = top_k.clip(max=2**24)
    draw[:] = draw.clip(max=1 - _FLOAT32.epsneg)
    return exact.astype(np.float32)
