"""The Markdown table that a check ends with."""

from collections import defaultdict
from collections.abc import Sequence

from gpu_host.runner import Outcome, Result

COLUMNS = ["expertd", "Graphs off", "transformers", "The card's limit"]
_MAX_DETAIL = 140


def status(result: Result) -> str:
    outcome = result.outcome if result.outcome is Outcome.PASSED else f"**{result.outcome}**"
    took = "" if result.outcome is Outcome.SKIPPED else f" in {result.seconds:.0f} s"
    detail = result.detail.strip("= ")[:_MAX_DETAIL]
    return f"{outcome}{took}: {detail}" if detail else f"{outcome}{took}"


def table(results: Sequence[Result], heading: str) -> str:
    """The stages come first. Several stages may then fill one row of figures."""
    rows = defaultdict[str, dict[str, str]](dict)
    for result in results:
        rows[f"`{result.name}`"][COLUMNS[0]] = status(result)
    for row, column, value in (figure for result in results for figure in result.figures):
        rows[row][column] = value
    lines = [
        [heading, *COLUMNS],
        ["---"] * (1 + len(COLUMNS)),
        *([row, *(cells.get(column, "") for column in COLUMNS)] for row, cells in rows.items()),
    ]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
