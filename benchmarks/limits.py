"""What this machine can do at best, by torch: bytes read a second, and float32 products."""

import time
from collections.abc import Callable

import torch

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
    print(f"{memory.nbytes / reading / 1e9:.1f} GB/s")
    print(f"{2 * len(square) ** 3 / best_seconds(lambda: square @ square) / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
