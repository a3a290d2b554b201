"""Asks llguidance whether a grammar compiles, in another process, since a small one can take minutes."""

import contextlib
import functools
import json
import subprocess
import sys
import threading

MAX_CHARACTERS = 1 << 19
MAX_SECONDS = 3  # of CPU time
_slots = threading.Semaphore(2)
_idle: list[subprocess.Popen[str]] = []


class TooComplex(Exception):
    """Compilation timed out. It is no ValueError, so that no fallback repeats it for each tool."""


def check_grammar(lark: str) -> None:
    """Raises ValueError if it does not compile."""
    if len(lark) > MAX_CHARACTERS:
        raise ValueError("it is too large")
    if (problem := _problem(lark)) is None:
        raise TooComplex(f"a schema is too complex to compile in {MAX_SECONDS} s")
    if problem:
        raise ValueError(problem)


@functools.lru_cache(256)
def _problem(lark: str) -> str | None:
    """Returns the compile error, which is empty for a valid grammar, or None if the checker died."""
    with _slots:
        checker = _checker()
        assert checker.stdin and checker.stdout
        print(json.dumps(lark), file=checker.stdin, flush=True)
        if answer := checker.stdout.readline():
            _idle.append(checker)
            return str(json.loads(answer))
        checker.communicate()
        return None


def _checker() -> subprocess.Popen[str]:
    with contextlib.suppress(IndexError):
        while (checker := _idle.pop()).poll() is not None:
            checker.communicate()
        return checker
    command = [sys.executable, "-P", "-m", "expertd.api.structured_output.checker", str(MAX_SECONDS)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
