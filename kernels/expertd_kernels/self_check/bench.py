"""Runs one call on the device and on the reference, and compares them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.errors import TritonError

from expertd_kernels.on_device import DeviceKernels
from expertd_kernels.self_check.host_weights import FrugalReference
from expertd_kernels.self_check.tolerance import Tolerance
from expertd_kernels.weights import Format

POOL = 32  # The reference computes this many rows, and a batch of any size is drawn from them.
_LARGEST_RESULT = 1 << 25  # values


class WrongKernel(Exception):
    """Names the kernel, its shapes and formats, and its error."""


class Sweep(NamedTuple):
    """The batches that a kernel is tried on. Tiles change at powers of two, so each octave has one."""

    sizes: tuple[int, ...] = (1, 2, 3, 7, 13, 29, 61, 125, 253, 509)
    least_rows: int = 16  # a smaller batch is repeated, so that its errors average out


@dataclass(frozen=True)
class BothSides:
    """An argument that each side has made for itself."""

    device: Any
    reference: Any
    formats: tuple[Format, ...] = ()  # of its weights
    description: str = ""


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Changes the leaves of dictionaries, lists and tuples."""
    if isinstance(value, dict):
        return {name: mapped(change, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([mapped(change, item) for item in value])
    return change(value)


class Bench:
    """Arguments are named, and their tensors are on the host. A kernel with no result gives its first."""

    def __init__(self, kernels: DeviceKernels[Any, Any], sweep: Sweep | None = None) -> None:
        self.kernels, self.reference, self.sweep = kernels, FrugalReference(), sweep or Sweep()
        self.passed: set[tuple[str, str]] = set()  # each kernel, and what it was given
        self._random, self._subject = torch.Generator(), ("", "")

    def check(self, name: str, description: str, probe: Callable[[], None]) -> None:
        """Runs the probe unless its like has passed. A fault meanwhile is blamed on that kernel."""
        if (name, description) not in self.passed:
            self._subject = name, description
            self._random.manual_seed(0)
            try:
                probe()
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TritonError, IndexError) as error:  # the last is a wild index in a result
                raise self._wrong(f"it failed with: {error}") from error
            self.passed.add(self._subject)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._random, dtype=torch.int32)

    def gains(self, *shape: int) -> Tensor:
        return 0.5 + torch.rand(shape, generator=self._random)

    def rows(self, *shape: int) -> Tensor:
        """A pool, whose rows differ in length so that a norm or a scale of the wrong row shows."""
        return self.floats(POOL, *shape) * self.gains(POOL, *[1] * len(shape))

    def twin(self, make: Callable[[Any], Any]) -> BothSides:
        return BothSides(make(self.kernels), make(self.reference))

    def actual(self, arguments: Mapping[str, Any]) -> Any:
        return self._call(self.kernels, "device", arguments)

    def expected(self, arguments: Mapping[str, Any]) -> Any:
        return self._call(self.reference, "reference", arguments)

    def sizes(self, width: int) -> list[int]:
        return [size for size in self.sweep.sizes if size * width <= _LARGEST_RESULT]

    def compare_batches(
        self, run: Callable[[Tensor], Tensor], expected: Tensor, rounding: float, width: int = 0
    ) -> None:
        """`run` takes the numbers of some rows of the pool. `width` is a row's room on the device."""
        tolerance = Tolerance(expected, rounding)
        for size in self.sizes(width or expected[0].numel()):
            batches = self.integers(len(expected), -(-self.sweep.least_rows // size), size)
            actual = [run(rows) for rows in batches]
            joined = torch.cat(actual) if len(actual) > 1 else actual[0]
            self.refuse(tolerance.fault(joined, batches.flatten()), size)

    def compare(self, actual: list[Tensor], expected: list[Tensor], rounding: float) -> None:
        """The results of several calls, whose rows are alike."""
        tolerance, first = Tolerance(torch.cat(expected), rounding), 0
        for own, wanted in zip(actual, expected, strict=True):
            self.refuse(tolerance.fault(own, torch.arange(first, first + len(wanted))), len(wanted))
            first += len(wanted)

    def compare_exactly(self, actual: Any, expected: Any, what: str) -> None:
        actual, expected = torch.as_tensor(actual).cpu(), torch.as_tensor(expected)
        wrong = int((actual != expected).sum()) if actual.shape == expected.shape else expected.numel()
        if wrong:
            self.refuse(f"{wrong} of {expected.numel()} {what} differ from the reference's", len(expected))

    def refuse(self, fault: str, rows: int) -> None:
        if fault:
            raise self._wrong(f"for a batch of {rows}, {fault}")

    def _call(self, kernels: Any, side: str, arguments: Mapping[str, Any]) -> Any:
        def own(value: Any) -> Any:
            if isinstance(value, BothSides):
                return getattr(value, side)
            return value.to(kernels.device, copy=True) if isinstance(value, Tensor) else value

        given = mapped(own, arguments)
        result = getattr(kernels, self._subject[0])(**given)
        return next(iter(given.values())) if result is None else result

    def _wrong(self, fault: str) -> WrongKernel:
        name, description = self._subject
        return WrongKernel(f"the kernel {name}({description}) is wrong on {self.kernels.device}: {fault}")
