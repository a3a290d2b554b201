"""One Soft MoE layer: served to 16 clients, and called in this process through soft-moe-pytorch."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from servers import expertd, processor, running
from soft_moe_pytorch import SoftMoE

from expertd_client import Client

WIDTH, EXPERTS, TOKENS, CLIENTS = 768, 32, 196, 16


def rate(call: Callable[[], object], callers: int, seconds: float) -> float:
    """Calls a second, each caller waiting for its last one. It counts until the last has ended."""

    def count(_: int) -> int:
        calls = 0
        with torch.inference_mode():
            while time.perf_counter() < began + seconds:
                call()
                calls += 1
        return calls

    began = time.perf_counter()
    with ThreadPoolExecutor(callers) as threads:
        calls = sum(threads.map(count, range(callers)))
    return calls / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    module, batch = (
        SoftMoE(WIDTH, seq_len=TOKENS, num_experts=EXPERTS).eval(),
        torch.randn(CLIENTS, TOKENS, WIDTH),
    )

    def flushing(x: torch.Tensor) -> object:
        """As expertd's gates do. Each measurement has new threads, so it affects no other."""
        torch.set_flush_denormal(True)
        return module(x)

    with tempfile.TemporaryDirectory() as folder:
        torch.save(module.state_dict(), Path(folder, "layer.pt"))
        command = [
            "env",
            f"XDG_CACHE_HOME={folder}",
            *expertd(f"{folder}/layer.pt", f"--workers={arguments.workers}"),
        ]
        with running(command) as server, Client(server.url, retries=0) as client, torch.inference_mode():
            layer = client.layer()
            error = (layer(batch[:1]) - module(batch[:1])).abs().max()
            print(f"{processor()}; the outputs differ by {error:.1e}\n")
            ways = {
                "soft-moe-pytorch, one request at a time": (lambda: module(batch[:1]), 1, 1),
                f"soft-moe-pytorch, a ready-made batch of {CLIENTS}": (lambda: module(batch), 1, CLIENTS),
                "The first with denormals flushed": (lambda: flushing(batch[:1]), 1, 1),
                "The second with denormals flushed": (lambda: flushing(batch), 1, CLIENTS),
                "expertd, one client": (lambda: layer(batch[:1]), 1, 1),
                f"expertd, {CLIENTS} clients": (lambda: layer(batch[:1]), CLIENTS, 1),
            }
            rates: dict[str, list[float]] = {name: [] for name in ways}
            for name, (call, callers, requests) in list(ways.items()) * arguments.rounds:
                rates[name].append(requests * rate(call, callers, arguments.seconds))
    served = statistics.median(rates[f"expertd, {CLIENTS} clients"])
    print(f"| | Requests/s: median (range) | expertd with {CLIENTS} clients is |\n|---|---|---|")
    for name, values in rates.items():
        median = statistics.median(values)
        print(f"| {name} | {median:.1f} ({min(values):.1f} to {max(values):.1f}) | {served / median:.2f}x |")


if __name__ == "__main__":
    main()
