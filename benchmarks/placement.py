"""Replays the experts that Granite chose on simulated workers, and prints the busiest worker's share."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.traces import busiest_shares


def main() -> None:
    print("| Workers | Tokens a call | Even split | Placed | Fair share | Layers that gain, of 24 |")
    print("|---|---|---|---|---|---|")
    for workers in (4, 8, 32):
        for tokens in (1, 16, 128):
            even, placed = busiest_shares(workers, tokens)
            row = f"{even.mean():.3f} | {placed.mean():.3f} | {1 / workers:.3f} | {(placed < even).sum()}"
            print(f"| {workers} | {tokens} | {row} |")


if __name__ == "__main__":
    main()
