"""What this machine can do at best: bytes read a second, by torch or by us, and torch's float32 products."""

import time
from collections.abc import Callable

import torch

from expertd.hardware.devices import Device
from expertd_kernels import Format, Weight
from expertd_kernels.memory import reserve


def best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(30):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def main() -> None:
    memory = torch.from_numpy(reserve(1 << 30, huge_pages=True)).view(torch.float32).fill_(1).view(-1, 1024)
    row, square = torch.ones(1024), torch.ones(2048, 2048)
    reading = min(best_seconds(memory.sum), best_seconds(lambda: memory @ row))
    flops = 2 * len(square) ** 3 / best_seconds(lambda: square @ square)
    kernels = Device("cpu", "cpu", None).load_kernels()  # last, since it pins this thread
    matrix = kernels.matrix(Weight(memory.numpy(), Format.FLOAT32))
    reading = min(reading, best_seconds(lambda: kernels.linear(row[None], matrix)))
    print(f"{memory.nbytes / reading / 1e9:.1f} GB/s, {flops / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
