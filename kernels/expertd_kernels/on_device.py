"""What kernels on an accelerator add to `Kernels`, so that a decode step needs no help from the host.

Each takes only arrays that are on the device. It launches the same work whatever they hold, so it can be
captured in a graph. Shapes are named as in `interface`.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol

import numpy as np

from expertd_kernels.interface import A, A_co, ExpertTable, Kernels, M, Sampling
from expertd_kernels.weights import Host

_FLOAT32 = np.finfo(np.float32)


class PairMask(NamedTuple, Generic[A_co]):
    """The pairs that one worker computes: those of its own experts, in the rows before the padding."""

    owned: A_co  # int32 [E], 1 or 0
    rows: A_co  # int32 [1]


class DeviceKernels(Kernels[A, M], Protocol[A, M]):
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
