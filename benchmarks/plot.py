"""Draws the table under "Speed" in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    table = re.search(r"(?m)^(\|.*\n)+", (DOCS / "performance.md").read_text().partition("## Speed")[2])
    assert table
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].splitlines())
    rows = [row for row in rows if row[0].startswith(("llama", "expertd"))]
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, len(titles) - 1, sharey=True), start=1):
        colours = ["#e08a1e" if row[0].startswith("expertd") else "#9aa3ad" for row in rows]
        bars = axes.barh(
            [row[0] for row in rows], [float(row[column].split()[0]) for row in rows], color=colours
        )
        axes.bar_label(bars, padding=2)
        axes.set(title=titles[column], xlabel="tokens/s", ylim=(len(rows) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
