"""How far rounding can take a kernel's results from the reference's."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from expertd_kernels.weights import Format

# Limits on an error, in units of a format's rounding times a typical result. One rounded input errs by 0.4
# in the root mean square, and an expert by about 1. One large weight can rule a whole row, so a row errs
# more than many do together.
_OF_MANY_ROWS, _OF_A_ROW, _OF_A_VALUE = 3.0, 8.0, 32.0
_LEAST_TYPICAL = 1e-4  # smaller results may come from subnormal float16 values
_ROUNDING = {Format.FLOAT32: 0.0, Format.FLOAT16: 2**-11, Format.BFLOAT16: 2**-8, Format.FLOAT8: 2**-4}
_DECODED = 2**-7  # the inputs and the decoded weights are both rounded to bfloat16


def rounding_of(formats: Iterable[Format] = ()) -> float:
    """The largest relative error of an input to a product with matrices in these formats.

    The least stands for float32's long sums and approximate functions, or for TF32 if torch may use it.
    """
    least = 2**-15 if torch.get_float32_matmul_precision() == "highest" else 2**-10
    return max([least, *(_ROUNDING.get(format, _DECODED) for format in formats)])


class Tolerance:
    """Judges rows of a result, given the reference's rows `[rows, ...]` for all the inputs of a check."""

    def __init__(self, expected: Tensor, rounding: float) -> None:
        expected = expected.flatten(1)
        self._columns = expected.isfinite().all(0).nonzero()[:, 0]  # the reference may leave some out
        self._expected, self._rounding = expected[:, self._columns].double(), rounding
        self._width = expected.shape[1]
        by_column = self._expected.square().mean(0).sqrt()
        self._by_column = by_column.clamp(min=max(_LEAST_TYPICAL, float(by_column.median())))
        self._by_row = (self._expected / self._by_column).square().mean(1, keepdim=True).sqrt().clamp(min=1)

    def fault(self, actual: Tensor, rows: Tensor) -> str:
        """What is wrong with `actual` as those rows of the expected ones, if anything."""
        if (shape := actual.flatten(1).shape) != (len(rows), self._width):
            return f"it gives {tuple(shape)} values in place of {len(rows), self._width}"
        errors = actual.flatten(1)[:, self._columns.to(actual.device)].cpu().double()
        errors.sub_(self._expected[rows]).div_(self._by_column).div_(self._by_row[rows]).abs_()
        if not errors.isfinite().all():
            return "it gives values that are not finite"
        if not errors.numel():
            return ""
        on_average = math.hypot(_OF_MANY_ROWS, _OF_A_ROW / math.sqrt(len(rows.unique())))
        for kind, error, limit in [
            ("largest", float(errors.max()), _OF_A_VALUE * self._rounding),
            ("average", float(errors.square_().mean().sqrt()), on_average * self._rounding),
        ]:
            if error > limit:
                return (
                    f"its {kind} error is {error:.2g} of a typical result, and rounding explains {limit:.2g}"
                )
        return ""
