"""A long seeded run of faults on a tiny model. It fails if any answer does, or if a process keeps growing."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support import models
from tests.support.chaos import Chaos, traffic
from tests.support.waiting import wait_for

# `freeze` stops a whole process, and `hang` only its computing thread.
FAULTS, ROUTER_FAULTS = (
    ["kill", "kill", "freeze", "hang", "hang", "join", "drain"],
    ["kill_router", "hang_router"],
)
TOKENS = 16
WARMING_FAULTS, MAX_MIB, MAX_DESCRIPTORS = 8, 16, 8


def footprint(chaos: Chaos, pid: int) -> tuple[float, int]:
    """With no guest, so that the number of links is the same each time."""
    chaos.dismiss_guests()
    process = psutil.Process(pid)
    return process.memory_info().rss / 2**20, process.num_fds()


def run(model: Path, link: str, arguments: argparse.Namespace) -> bool:
    """The router lives through the first half, and one worker through the second."""
    faults, together, flat, began = Counter[str](), Counter[int](), True, time.monotonic()
    with (
        Chaos(model, link, arguments.seed, arguments.workers, arguments.stall_timeout) as chaos,
        traffic(chaos.server.ready().sdk, pause=0.2, tokens=TOKENS) as answered,
    ):
        for half, (survivor, kinds) in enumerate([("router", FAULTS), ("worker", FAULTS + ROUTER_FAULTS)], 1):
            pid = chaos.server.router().pid if survivor == "router" else wait_for(chaos.whole)[0]
            chaos.spared, watched = {pid}, {survivor: pid, "front end": chaos.server.front.pid}
            warm_at, before = faults.total() + WARMING_FAULTS, {}
            while not before or faults.total() < max(arguments.faults, 20) * half / 2:
                if not before and faults.total() >= warm_at:
                    before = {name: footprint(chaos, pid) for name, pid in watched.items()}
                count = chaos.rng.randint(1, arguments.at_once)
                struck = chaos.strike(answered, *chaos.rng.choices(kinds, k=count))
                faults.update(struck)
                together[len(struck)] += 1
                progress = (
                    f"{time.monotonic() - began:.0f} s, {faults.total()} faults, {len(answered)} answers"
                )
                print(f"{link}: {progress}: {' + '.join(struck)}", flush=True)
            for name, pid in watched.items():
                if not psutil.pid_exists(pid):
                    causes = [line for line in chaos.server.output.splitlines() if f"(pid {pid})" in line]
                    print(f"{link}, {name}: it was spared, and ended all the same", *causes[-5:], sep="\n")
                    flat = False
                    continue
                (mib, fds), (mib_after, fds_after) = before[name], footprint(chaos, pid)
                print(f"{link}, {name}: {mib:.0f} to {mib_after:.0f} MiB, {fds} to {fds_after} fds")
                flat &= mib_after <= mib + MAX_MIB and fds_after <= fds + MAX_DESCRIPTORS
        cuts, exits = (
            chaos.server.output.count(words) for words in ("a call to it made no", "process exits")
        )
    print(f"{link}: {len(answered)} answers, none failed or changed; {faults.total()} faults: {dict(faults)}")
    print(f"{link}: strikes by their number of faults: {dict(sorted(together.items()))}")
    print(f"{link}: stalls cut {cuts} links and ended {exits} processes")
    return flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=60, help="for each link; at least 20")
    parser.add_argument("--links", nargs="+", default=["shm", "gloo"])
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--at-once", type=int, default=4, help="the most faults in one strike")
    parser.add_argument("--stall-timeout", type=float, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = models.save(models.build("granitemoe"), Path(folder))
        flat = [run(model, link, arguments) for link in arguments.links]
    sys.exit(None if all(flat) else "a spared process grew or ended")


if __name__ == "__main__":
    main()
