"""Rows as integers on a binary grid, which is how they pass between hosts. All arrays are on the host.

A row with grid g holds multiples of `2 ** g`. Its own largest value sets g, so no model's scale is assumed.

- A narrow row is int16 `[1 + D]`: its grid, and its values.
- A term is int32 `[2 + O]`: a token, a grid, and the exact sum of some of that token's weighted outputs, each
  first rounded to 22 bits on its own grid. A token's result is the exact sum of its terms, rounded once. So
  it does not depend on which worker summed which outputs.
"""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

import numpy as np

from expertd_kernels.weights import Host

TERM_HEAD = 2
FINEST_GRID, NOT_FINITE = -120, 127  # a row with the latter stands for NaN throughout
_NARROW_BITS, _TERM_BITS = 15, 22


class FixedPoint(Protocol):
    def narrow(self, x: Host, out: Host, /) -> None: ...

    def widen(self, x: Host, /) -> Host: ...

    def fold(self, y: Host, tokens: Host, weights: Host, out: Host, /) -> int:
        """Writes the terms of the pairs' outputs `y[P, O]` at the top of `out[P, 2 + O]`, and counts them.

        Neighbours with the same token share a term, unless its 32 bits might overflow.
        """

    def total(self, parts: Sequence[Host], tokens: int, width: int, /) -> Host:
        """float32 `[tokens, width]`, from terms in any order."""


class ReferenceFixedPoint:
    """It sums in float64, which is exact while a token's grids are within about 20 bits of each other."""

    def narrow(self, x: Host, out: Host) -> None:
        out[:, 0], values = _on_grid(x, _NARROW_BITS)
        out[:, 1:] = values.clip(-32767, 32767)

    def widen(self, x: Host) -> Host:
        return _off_grid(x[:, 0], x[:, 1:]).astype(np.float32)

    def fold(self, y: Host, tokens: Host, weights: Host, out: Host) -> int:
        with np.errstate(all="ignore"):
            grids, values = _on_grid(y * weights[:, None], _TERM_BITS)
        count = 0
        for token, grid, row in zip(tokens.tolist(), grids.tolist(), values, strict=True):
            if count and out[count - 1, 0] == token and NOT_FINITE not in (grid, out[count - 1, 1]):
                last = out[count - 1]
                finest = min(grid, int(last[1]))
                both = last[TERM_HEAD:] * 2.0 ** (last[1] - finest) + row * 2.0 ** (grid - finest)
                if np.abs(both).max() < 2**31:
                    last[1], last[TERM_HEAD:] = finest, both
                    continue
            out[count, :TERM_HEAD], out[count, TERM_HEAD:] = (token, grid), row
            count += 1
        return count

    def total(self, parts: Sequence[Host], tokens: int, width: int) -> Host:
        sums = np.zeros((tokens, width))
        for terms in parts:
            np.add.at(sums, terms[:, 0], _off_grid(terms[:, 1], terms[:, TERM_HEAD:]))
        return sums.astype(np.float32)


def _on_grid(x: Host, bits: int) -> tuple[Host, Host]:
    largest = np.abs(x).max(1)
    is_finite = np.isfinite(largest)
    grids = np.where(largest > 0, np.frexp(largest)[1] - bits, FINEST_GRID).clip(min=FINEST_GRID)
    values = np.rint(np.where(is_finite[:, None], x, 0) * 2.0 ** -grids[:, None])
    return np.where(is_finite, grids, NOT_FINITE), values


def _off_grid(grids: Host, values: Host) -> Host:
    return np.asarray(values * np.where(grids == NOT_FINITE, np.nan, 2.0**grids)[:, None])


def fixed_point_for(kernels: object) -> FixedPoint:
    """The CPU kernels' own, on their threads. Other kernels get one that runs on its caller's."""
    return getattr(kernels, "fixed_point", None) or _unthreaded()


@cache
def _unthreaded() -> FixedPoint:
    try:
        from expertd_kernels.cpu import CpuKernels
    except ImportError:  # A bare checkout has no build of them.
        return ReferenceFixedPoint()
    return CpuKernels().fixed_point
