"""A long seeded run of faults on a tiny model. It fails if any answer does, or if a process keeps growing."""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support import models
from tests.support.chaos import CLIENTS, Chaos, traffic
from tests.support.waiting import wait_for

FAULTS = ["kill", "kill", "freeze", "join", "drain"]
WARMING_FAULTS, MAX_MIB, MAX_DESCRIPTORS = 8, 16, 8


def footprint(chaos: Chaos, pid: int) -> tuple[float, int]:
    """With no guest, so that the number of links is the same each time."""
    chaos.dismiss_guests()
    process = psutil.Process(pid)
    return process.memory_info().rss / 2**20, process.num_fds()


def run(model: Path, link: str, seed: int, count: int) -> bool:
    """The router lives through the first half, and one worker through the second."""
    faults, flat = Counter[str](), True
    with Chaos(model, link, seed) as chaos, traffic(chaos.server.ready().sdk, pause=0.01) as answered:
        front = next(child.pid for child in chaos.server.process.children() if "api" in child.cmdline())
        for survivor, kinds in [("router", FAULTS), ("worker", [*FAULTS, "kill_router", "kill_router"])]:
            pid = chaos.server.router().pid if survivor == "router" else wait_for(chaos.whole)[0]
            chaos.spared, watched = {pid}, {survivor: pid, "front end": front}
            for number in range(count // 2):
                if number == WARMING_FAULTS:
                    before = {name: footprint(chaos, pid) for name, pid in watched.items()}
                fault = chaos.rng.choice(kinds)
                chaos.strike(fault)
                enough = len(answered) + 4 * CLIENTS  # or one request might meet three router crashes
                wait_for(lambda: len(answered) >= enough)  # noqa: B023
                faults[fault] += 1
            for name, pid in watched.items():
                (mib, fds), (mib_after, fds_after) = before[name], footprint(chaos, pid)
                print(f"{link}, {name}: {mib:.0f} to {mib_after:.0f} MiB, {fds} to {fds_after} fds")
                flat &= mib_after <= mib + MAX_MIB and fds_after <= fds + MAX_DESCRIPTORS
    print(f"{link}: {len(answered)} answers, none failed or changed; {faults.total()} faults: {dict(faults)}")
    return flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=60, help="for each link; at least 20")
    parser.add_argument("--links", nargs="+", default=["shm", "gloo"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = models.save(models.build("granitemoe"), Path(folder))
        flat = [run(model, link, arguments.seed, max(arguments.faults, 20)) for link in arguments.links]
    sys.exit(None if all(flat) else "memory or descriptors grew")


if __name__ == "__main__":
    main()
