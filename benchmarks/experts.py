"""The CPU's expert kernel alone, on experts of Qwen3-30B's size that no cache holds.

Any arguments name the formats to measure.
"""

import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from expertd.hardware.devices import Device
from expertd_kernels import Activation, Encoding, Expert, ExpertShape, Format, Host, Share, Weight, integers
from expertd_kernels.memory import reserve

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.encodings import ENCODINGS, name_of, random_weight

SHAPE = ExpertShape(128, 2048, 768, 2048, True, Activation.SILU)
SIZES = [(SHAPE.intermediate_size, SHAPE.hidden_size)] * 2 + [(SHAPE.hidden_size, SHAPE.intermediate_size)]
CALLS = {"8 experts, 1 row each": (8, 1), "16, 2 rows each": (16, 2), "16, 32 rows each": (16, 32)}
LOADED = [Format.BFLOAT16, Format.INT8, Format.INT4]
rng = np.random.default_rng(0)


def copies(one: Host) -> Host:
    many = reserve(SHAPE.experts * one.nbytes, huge_pages=True).view(one.dtype).reshape(-1, *one.shape)
    many[:] = one
    return many


def weights(encoding: Encoding, rows: int, columns: int) -> list[Weight]:
    format, values = encoding.format, rng.standard_normal((rows, columns), np.float32) / 50
    if format not in LOADED:
        one = random_weight(rng, rows, columns, encoding)
    elif format.bits:
        one = Weight(integers.quantise(values, format.bits), format, columns=columns)
    else:
        one = Weight(format.narrow(values), format)
    many = [replace(one, values=copy) for copy in copies(one.values)]
    if not one.scaling:
        return many
    scalings = [one.scaling._replace(values=copy) for copy in copies(one.scaling.values)]
    return [replace(weight, scaling=scaling) for weight, scaling in zip(many, scalings, strict=True)]


def seconds_of_a_call(kernels, table, experts: int, each: int) -> float:
    x = rng.standard_normal((4 * each if each > 1 else 1, SHAPE.hidden_size), np.float32)
    out, seconds = np.ones((experts * each, SHAPE.hidden_size), np.float32), []
    for first in [*range(0, SHAPE.experts, experts)] * 3:
        pairs = np.array([rng.integers(0, len(x), len(out)), first + np.arange(len(out)) // each], np.int32)
        began = time.perf_counter()
        kernels.experts(Share(x, pairs), table, out)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def main() -> None:
    kernels = Device("cpu", "cpu", None).load_kernels()
    print(f"| GB/s of weights, and GFLOP/s | {' | '.join(CALLS)} |\n{'|---' * (len(CALLS) + 1)}|")
    for encoding in [*map(Encoding, LOADED), *ENCODINGS]:
        if sys.argv[1:] and encoding.format not in sys.argv[1:]:
            continue
        table, cells = kernels.expert_table(SHAPE, [encoding] * 3), []
        for index, parts in enumerate(zip(*(weights(encoding, *size) for size in SIZES), strict=True)):
            table.put(index, Expert(*parts))
        size = sum(part.values.nbytes + (part.scaling.values.nbytes if part.scaling else 0) for part in parts)
        for experts, each in CALLS.values():
            rate = experts / seconds_of_a_call(kernels, table, experts, each) / 1e9
            flops = 6 * each * SHAPE.hidden_size * SHAPE.intermediate_size
            cells.append(f"{rate * size:.1f}, {rate * flops:.0f}")
        print(f"| {name_of(encoding)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
