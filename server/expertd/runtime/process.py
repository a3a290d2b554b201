"""How each of our processes starts and ends."""

import ctypes
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from expertd.runtime import logs
from expertd.runtime.errors import ExpertdError

log = logging.getLogger("expertd")
# Set by the supervisor to its own pid.
SUPERVISOR_VARIABLE = "EXPERTD_SUPERVISOR_PID"
# An eventfd of the supervisor's, for `announce_answering`.
ANSWERING_VARIABLE = "EXPERTD_ANSWERING_FD"
# The longest that SIGTERM waits for open requests.
DRAIN_SECONDS = 25
_PR_SET_PDEATHSIG = 1


class Terminated(KeyboardInterrupt):
    """SIGTERM, as opposed to Ctrl-C."""


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def run(main: Callable[[], None], log_level: str, log_format: str = "text") -> NoReturn:
    """Runs `main`, in which SIGINT and SIGTERM raise KeyboardInterrupt, and ends the process."""
    _die_with_supervisor()
    logs.set_up(log_level, log_format)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _terminate)
    status = 1
    try:
        main()
        status = 0
    except KeyboardInterrupt:
        status = 0
    except ExpertdError as error:
        if log_format == "json":
            log.error("%s", error)
        else:
            print(f"error: {error}", file=sys.stderr)
    except Exception:
        log.exception("the process failed")
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        # A thread that returns from C++ while the interpreter is being torn down aborts the process.
        os._exit(status)


def announce_answering() -> None:
    """Tells the supervisor, if there is one, that silence no longer means that this process is starting."""
    if (descriptor := os.environ.get(ANSWERING_VARIABLE)) is not None:
        os.eventfd_write(int(descriptor), 1)


def _die_with_supervisor() -> None:
    if (supervisor := os.environ.pop(SUPERVISOR_VARIABLE, None)) is not None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(supervisor):  # it died before the line above
            os._exit(1)
