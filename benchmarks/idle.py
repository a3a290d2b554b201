"""The share of a core that a server takes while it has no request."""

import argparse
import asyncio
import shlex
import time

import load
from servers import MODEL, expertd, running

SETTLING_SECONDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--args", default="", help="options for expertd serve")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    with running(expertd(MODEL, *shlex.split(options.args))) as server:
        asyncio.run(load.decode(server.url, streams=1, tokens=16))
        time.sleep(SETTLING_SECONDS)
        before = {one: sum(one.cpu_times()[:2]) for one in [server.process, *server.process.children()]}
        time.sleep(options.seconds)
        shares = {one: (sum(one.cpu_times()[:2]) - used) / options.seconds for one, used in before.items()}
        for process, share in shares.items():
            command = process.cmdline()
            print(f"{command[command.index('expertd') + 1]}: {share:.2%}")
    print(f"together: {sum(shares.values()):.2%} of a core")


if __name__ == "__main__":
    main()
