"""Child processes that cannot outlive the supervisor."""

import contextlib
import logging
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from expertd.config.option import command_line
from expertd.hardware.cpus import format_cpu_list
from expertd.runtime.process import ANSWERING_VARIABLE, SUPERVISOR_VARIABLE

log = logging.getLogger("expertd.serve")
_STOP_SECONDS = 5.0
# A child that ends sooner than this waits twice as long as last time, up to the same limit.
_STEADY_SECONDS = 10.0


class Child:
    """One `expertd` command. Start it from the main thread: the kernel kills it when that thread ends."""

    def __init__(
        self, name: str, command: str, config: object, fds: Sequence[int] = (), cpus: Collection[int] = ()
    ) -> None:
        """With `cpus`, the process and its replacements are confined to them."""
        self.name, self._command, self._config, self._fds = name, command, config, fds
        self._cpus = cpus
        self._backoff = 0.0
        self._restart_at = math.inf
        self._answering = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.start()

    def start(self) -> None:
        # The supervisor has read EXPERTD_* itself, and passes each child what is meant for it.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("EXPERTD_")}
        environment[SUPERVISOR_VARIABLE] = str(os.getpid())
        environment[ANSWERING_VARIABLE] = str(self._answering)
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._answering)  # which clears what its predecessor wrote
        arguments, secrets = command_line(self._config)
        self._started = time.monotonic()
        with _running_on(self._cpus):
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "expertd", self._command, *arguments],
                env=environment | secrets,
                stdin=subprocess.DEVNULL,
                pass_fds=(*self._fds, self._answering),
                start_new_session=True,  # Ctrl-C reaches the supervisor alone, which stops them in order
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    def has_answered(self) -> bool:
        return bool(select.select([self._answering], [], [], 0)[0])

    def is_stopped(self) -> bool:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2].startswith("T")
        return False

    def kill(self) -> None:
        self._process.kill()

    def ending(self) -> str | None:
        """How it ended, if it has."""
        status = self._process.poll()
        if status is None:
            return None
        how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return f"{self.name} (pid {self._process.pid}) {how}"

    def restart_if_ended(self) -> None:
        """Starts it again if it has ended, with back-off. Call it often."""
        now = time.monotonic()
        if self._restart_at == math.inf and (ending := self.ending()):
            steady = now - self._started > _STEADY_SECONDS
            self._backoff = 0.0 if steady else min(max(2 * self._backoff, 0.25), _STEADY_SECONDS)
            self._restart_at = now + self._backoff
            log.warning("%s; starting another in %g s", ending, self._backoff)
        if now >= self._restart_at:
            self._restart_at = math.inf
            self.start()

    def send(self, number: int) -> None:
        self._process.send_signal(number)
        self._process.send_signal(signal.SIGCONT)

    def reap(self, deadline: float) -> None:
        try:
            self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


@contextlib.contextmanager
def _running_on(cpus: Collection[int]) -> Iterator[None]:
    """A child inherits this thread's affinity, so even its first page and its first thread are confined."""
    with contextlib.ExitStack() as stack:
        if cpus:
            before = os.sched_getaffinity(0)
            try:
                os.sched_setaffinity(0, cpus)
            except OSError as error:  # as when the container's cpuset has changed
                log.warning("cannot confine a process to CPUs %s: %s", format_cpu_list(cpus), error.strerror)
            else:
                stack.callback(os.sched_setaffinity, 0, before)
        yield


def stop(children: Sequence[Child], number: int = signal.SIGTERM) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    for child in children:
        child.send(number)
    for child in children:
        child.reap(deadline)
