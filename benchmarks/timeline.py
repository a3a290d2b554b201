"""Where the time of one stream's token goes, as the router sees it."""

import argparse
import asyncio
import itertools
import json
import os
import shlex
import signal
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import load
from servers import MODEL, Running, expertd, running

Call = tuple[float, float, str]  # its start, its end and its kernel
EXPERTS = "Experts, and the way to them and back"
KERNELS = {
    "submit": EXPERTS,
    "result": EXPERTS,
    "dense_expert": "Shared experts",
    "linear": "Attention's projections",
    "linear_add": "Attention's projections",
    "head": "Output head",
    "attend": "Attention",
}


def calls_of(server: Running, folder: Path) -> list[Call]:
    children = server.process.children()
    for child in children:
        child.send_signal(signal.SIGUSR1)
    while len(files := list(folder.glob("*.json"))) < len(children):
        time.sleep(0.1)
    return sorted(tuple(call) for file in files for call in json.loads(file.read_text()))


def tokens(calls: list[Call]) -> Iterator[Counter[str]]:
    """The seconds of each part. A token runs from one embedding to the next."""
    parts, now = Counter[str](), calls[0][0]
    for (began, ended, name), (*_, following) in itertools.pairwise(calls):
        if name == "embed":
            parts["Sampling and scheduling"] += began - now
            yield parts
            parts = Counter[str]()
        else:
            parts["Python between the router's kernels"] += began - now
        part = KERNELS.get("head" if following == "embed" else name, "Gate and other small kernels")
        parts[part] += ended - began
        now = ended


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--args", action="append", help="options for expertd serve; repeat for more columns")
    parser.add_argument("--model", default=MODEL)
    options, columns = parser.parse_args(), {}
    for arguments in options.args or [""]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(PYTHONPATH=str(Path(__file__).parent / "timed"), TIMED_FOLDER=folder)
            with running(expertd(options.model, *shlex.split(arguments))) as server:
                for topic in range(3):
                    asyncio.run(load.decode(server.url, streams=1, tokens=64, first_topic=topic))
                each = sorted(tokens(calls_of(server, Path(folder))), key=Counter.total)
        middle = each[len(each) // 4 : -len(each) // 4]  # which leaves out prompts and pauses
        columns[arguments] = {part: statistics.mean(one[part] for one in middle) for part in middle[0]}

    print(f"| Milliseconds | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    first = next(iter(columns.values()))
    for part in sorted(first, key=first.__getitem__, reverse=True):
        print(f"| {part} | {' | '.join(f'{1e3 * column[part]:.1f}' for column in columns.values())} |")
    print(f"| A token | {' | '.join(f'{1e3 * sum(column.values()):.1f}' for column in columns.values())} |")


if __name__ == "__main__":
    main()
