"""Measures a model that does not fit under a cap on memory: beside llama-server, and with a further host."""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import load
from hosts import GIGABIT, evict, memory_cap, network, shape
from servers import MODEL, Running, command, expertd, processor, running, spread, started

from expertd.hardware.host import usable_cores
from expertd.runtime.sizes import parse_size
from expertd.weights import hub
from expertd.weights.checkpoint import weight_files
from expertd_client import Client
from expertd_kernels.memory import reserve

_READERS, _READ_BYTES = 8, 2 << 20


def disk_rate(path: Path) -> float:
    """The best of three direct reads of the whole file, in bytes a second."""

    def read(first: int) -> None:
        buffer = reserve(_READ_BYTES, huge_pages=True)
        for offset in range(first * _READ_BYTES, size, _READERS * _READ_BYTES):
            os.preadv(fd, [buffer.data], offset)

    fd, size, times = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size, []
    for _ in range(3):
        began = time.perf_counter()
        with ThreadPoolExecutor(_READERS) as threads:
            list(threads.map(read, range(_READERS)))
        times.append(time.perf_counter() - began)
    os.close(fd)
    return size / min(times)


def measure(name: str, server: Running, rounds: int) -> None:
    def bytes_read() -> int:
        return sum(one.io_counters().read_bytes for one in [server.process, *server.process.children()])

    asyncio.run(load.decode(server.url, streams=1, tokens=24))
    decodes, prefills, reads = [], [], []
    for turn in range(rounds):
        before, began = bytes_read(), time.perf_counter()
        decodes.append(asyncio.run(load.decode(server.url, streams=1, tokens=48, first_topic=turn + 1)))
        reads.append((bytes_read() - before) / (time.perf_counter() - began))
        prefills.append(asyncio.run(load.prefill(server.url)))
    print(
        f"| {name} | {spread(decodes)} | {spread(prefills)} | {statistics.median(reads) / 1e9:.2f} |",
        flush=True,
    )


def wait_until_resident(url: str) -> None:
    with Client(url, retries=0) as client:
        while any(w.state != "ready" or w.experts > w.resident_experts for w in client.cluster().workers):
            time.sleep(1)


def with_a_further_host(model: str, capped: Sequence[str], rounds: int) -> None:
    with network() as hosts:
        own, further = hosts.add("own"), hosts.add("further")
        shape(hosts, further, GIGABIT)
        serving = expertd(model, f"--host={own.address}", f"--listen={own.address}:7000")
        with running([*capped, *own.prefix, *serving], own.address) as server:
            measure("expertd", server, rounds)
            with started([*further.prefix, *command("worker", f"--join={own.address}:7000")]):
                wait_until_resident(server.url)
                measure("expertd, and a worker over 1 Gbit/s", server, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--cap", type=parse_size, default="1500MiB")
    parser.add_argument("--llama-server", help="the program, built for this processor")
    parser.add_argument("--gguf", type=Path, help="the same weights, converted for it")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    folder = Path(options.model) if Path(options.model).is_dir() else hub.locate(options.model, None)
    files = [folder / name for name in weight_files(folder)]
    with contextlib.ExitStack() as stack:
        capped = stack.enter_context(memory_cap(options.cap))
        print(f"{processor()}\n")
        print(
            "| Tokens/s | Decode, 1 stream | Prefill, 512 tokens | GB/s read in decode |\n|---|---|---|---|"
        )
        if options.llama_server:
            evict([options.gguf])
            disk_rate(options.gguf)  # so that a virtual disk's own cache favours neither
            settings = ["-m", str(options.gguf), "-t", str(usable_cores()), "-np", "1", "-c", "2048"]
            with running([*capped, options.llama_server, *settings]) as server:
                measure("llama-server", server, options.rounds)
            evict([options.gguf])  # or its pages would count against the cap
        evict(files)
        rate = disk_rate(files[0])
        with_a_further_host(options.model, capped, options.rounds)
        print(f"\nThe disk reads {rate / 1e9:.2f} GB/s.\n", flush=True)
        evict(files)
        imagined = ["--dry-run", "--imagine-host=8GiB", "--imagine-link=1Gbit,0.05ms"]
        subprocess.run([*capped, *expertd(options.model, *imagined)], check=True)


if __name__ == "__main__":
    main()
