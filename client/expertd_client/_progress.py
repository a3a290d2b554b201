"""A progress bar on stderr."""

import shutil
import sys
import time
from typing import Self

_CELLS = 24
_REDRAW_SECONDS = 0.1


class Progress:
    """With `shown` as None, it is drawn only on a terminal."""

    def __init__(self, total: int, shown: bool | None) -> None:
        wanted = sys.stderr is not None and sys.stderr.isatty() if shown is None else shown
        self._shown = wanted and total > 0
        self._total = total
        self._done = self._failed = self._tokens = self._width = 0
        self._started = self._drawn = time.monotonic()

    def advance(self, *, tokens: int, failed: bool) -> None:
        self._done += 1
        self._failed += failed
        self._tokens += tokens
        if time.monotonic() - self._drawn >= _REDRAW_SECONDS:
            self._draw()

    def __enter__(self) -> Self:
        self._draw()
        return self

    def __exit__(self, *exception: object) -> None:
        self._draw(end="\n")

    def _draw(self, end: str = "") -> None:
        if self._shown:
            self._drawn = time.monotonic()
            line = self._line(self._drawn - self._started).ljust(self._width)
            line = line[: shutil.get_terminal_size().columns - 1]  # one that wraps cannot be drawn over
            self._width = len(line)
            print(f"\r{line}", end=end, file=sys.stderr, flush=True)

    def _line(self, seconds: float) -> str:
        bar = "#" * (_CELLS * self._done // self._total)
        parts = [f"[{bar:-<{_CELLS}}] {self._done}/{self._total}"]
        if self._failed:
            parts.append(f"{self._failed} failed")
        if self._tokens and seconds:
            parts.append(f"{self._tokens / seconds:.0f} tokens/s")
        if 0 < self._done < self._total:
            minutes, rest = divmod(round(seconds / self._done * (self._total - self._done)), 60)
            parts.append(f"{minutes}:{rest:02} left")
        return ", ".join(parts)
