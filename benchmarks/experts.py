"""The CPU's expert kernel alone, on experts of Granite 1B's size that no cache holds."""

import statistics
import time

import numpy as np

from expertd.hardware.devices import Device
from expertd_kernels import Activation, Expert, ExpertShape, Format, Share, Weight, integers
from expertd_kernels.memory import reserve

SHAPE = ExpertShape(160, 1024, 512, 1024, True, Activation.SILU)
CALLS = {"4 experts, 1 row each": (4, 1), "16, 4 rows each": (16, 4), "16, 128 rows each": (16, 128)}
rng = np.random.default_rng(0)


def weights(format: Format, rows: int, columns: int) -> list[Weight]:
    values = rng.standard_normal((rows, columns), np.float32) / 50
    one = integers.quantise(values, format.bits) if format.bits else format.narrow(values)
    copies = reserve(SHAPE.experts * one.nbytes, huge_pages=True).view(one.dtype).reshape(-1, *one.shape)
    copies[:] = one
    return [Weight(copy, format, columns=columns if format.bits else 0) for copy in copies]


def main() -> None:
    kernels, sizes = (
        Device("cpu", "cpu", None).load_kernels(),
        [(SHAPE.intermediate_size, SHAPE.hidden_size)] * 2 + [(SHAPE.hidden_size, SHAPE.intermediate_size)],
    )
    x = rng.standard_normal((512, SHAPE.hidden_size), np.float32)
    print(f"| GB/s of weights, and GFLOP/s | {' | '.join(CALLS)} |\n{'|---' * (len(CALLS) + 1)}|")
    for format in (Format.BFLOAT16, Format.INT8, Format.INT4):
        table, cells = kernels.expert_table(SHAPE, format), []
        for index, parts in enumerate(zip(*(weights(format, *size) for size in sizes), strict=True)):
            table.put(index, Expert(*parts))
        for experts, each in CALLS.values():
            seconds, rows, out = (
                [],
                4 * each if each > 1 else 1,
                np.ones((experts * each, SHAPE.hidden_size), np.float32),
            )
            for first in [*range(0, SHAPE.experts, experts)] * 2:
                pairs = np.array(
                    [rng.integers(0, rows, len(out)), first + np.arange(len(out)) // each], np.int32
                )
                began = time.perf_counter()
                kernels.experts(Share(x[:rows], pairs), table, out)
                seconds.append(time.perf_counter() - began)
            rate = experts / statistics.median(seconds) / 1e9
            size, flops = (
                sum(part.values.nbytes for part in parts),
                6 * each * SHAPE.hidden_size * SHAPE.intermediate_size,
            )
            cells.append(f"{rate * size:.1f}, {rate * flops:.0f}")
        print(f"| {format} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
