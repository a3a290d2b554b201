"""Runs stages side by side, each under its own time limit and all under one."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from gpu_host import keeper

_POLL_SECONDS = 0.05
_FALLBACK = "falls back to eager"


@dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str]
    seconds: float  # from its own start if it is timed, and otherwise from that of the whole check
    timed: bool = False  # it has the host to itself, and may report figures
    needs: tuple[str, ...] = ()  # stages that must pass first


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"
    SKIPPED = "SKIPPED"


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Outcome
    detail: str
    seconds: float = 0.0
    log: str = ""
    figures: Sequence[Sequence[str]] = ()  # each is a row, a column and a value


class _Running:
    def __init__(self, stage: Stage, seconds: float, folder: Path, environment: Mapping[str, str]) -> None:
        self.stage, self._began = stage, time.monotonic()
        self._log, self._figures = folder / f"{stage.name}.log", folder / f"{stage.name}.figures"
        self._figures.write_text("")
        figures = {"GPU_CHECK_FIGURES": str(self._figures)} if stage.timed else {}
        self._deadline = self._began + seconds + 2 * keeper.GRACE_SECONDS
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(seconds), *stage.command],
                env={**environment, **figures},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def result(self) -> Result | None:
        """None while it runs. A process that is stuck in the driver cannot be killed, and is left behind."""
        status, now = self.process.poll(), time.monotonic()
        if status is None and now < self._deadline:
            return None
        log = self._log.read_text(errors="replace")
        detail = log.strip().rpartition("\n")[2]
        figures = [json.loads(line) for line in self._figures.read_text().splitlines()]
        if status in (None, keeper.TIMED_OUT):
            outcome = Outcome.TIMED_OUT
        else:
            outcome = Outcome.FAILED if status else Outcome.PASSED
        if fallbacks := [line for line in log.splitlines() if _FALLBACK in line]:
            outcome, detail, figures = Outcome.FAILED, fallbacks[0], []
        return Result(self.stage.name, outcome, detail, now - self._began, log, figures)


def _startable(waiting: Sequence[Stage], running: Sequence[Stage], ended: set[str]) -> Stage | None:
    """Timed stages go last, one at a time."""
    ready = [stage for stage in waiting if ended.issuperset(stage.needs)]
    if any(stage.timed for stage in running):
        return None
    return min((one for one in ready if not (one.timed and running)), key=lambda s: s.timed, default=None)


def run_stages(
    stages: Sequence[Stage], deadline: float, jobs: int, folder: Path, environment: Mapping[str, str]
) -> Iterator[Result]:
    """Starts them in order, and yields each one's result as it ends. `deadline` is in monotonic time."""
    waiting, running, outcomes = list(stages), list[_Running](), dict[str, Outcome]()
    began = time.monotonic()
    try:
        while waiting or running:
            results = {one: result for one in running if (result := one.result())}
            running = [one for one in running if one not in results]
            ended = list(results.values())
            stage = _startable(waiting, [one.stage for one in running], set(outcomes))
            if stage and len(running) < jobs and not ended:
                waiting.remove(stage)
                now = time.monotonic()
                left = min(deadline, (now if stage.timed else began) + stage.seconds) - now
                if unmet := [name for name in stage.needs if outcomes[name] is not Outcome.PASSED]:
                    ended.append(Result(stage.name, Outcome.SKIPPED, f"it needs {unmet[0]}"))
                elif left <= 0:
                    ended.append(Result(stage.name, Outcome.SKIPPED, "no time was left"))
                else:
                    running.append(_Running(stage, left, folder, environment))
            elif not ended:
                time.sleep(_POLL_SECONDS)
            outcomes |= {result.name: result.outcome for result in ended}
            yield from ended
    finally:
        for one in running:
            one.process.terminate()
        for one in running:
            one.process.wait()
