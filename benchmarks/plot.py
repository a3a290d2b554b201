"""Draws the table under "Speed" in docs/performance.md, as ratios to llama.cpp."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def rates(cell: str) -> list[float]:
    """Those of expertd, llama.cpp and ik_llama.cpp."""
    return [float(rate.replace("aborts", "nan")) for rate in cell.partition(",")[0].split("/")]


def main() -> None:
    table = re.search(r"(?m)^(\|.*\n)+", (DOCS / "performance.md").read_text().partition("## Speed")[2])
    assert table
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].splitlines())
    figure, places = Figure(figsize=(10, 3.4), layout="constrained"), np.arange(len(rows))
    for column, axes in enumerate(figure.subplots(1, len(titles) - 1, sharey=True), start=1):
        own, base, peer = np.array([rates(row[column]) for row in rows]).T
        for name, speeds, shift, colour in [
            ("expertd", own, -0.2, "#e08a1e"),
            ("ik_llama.cpp", peer, 0.2, "#9aa3ad"),
        ]:
            bars = axes.barh(places + shift, speeds / base, 0.4, color=colour, label=name)
            axes.bar_label(bars, fmt="%.2f", padding=5, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set(title=titles[column], xlabel="times llama.cpp", ylim=(len(rows) - 0.4, -0.6))
        axes.set_yticks(places, [row[0] for row in rows])
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, loc="outside upper right", ncols=2)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
