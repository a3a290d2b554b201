"""How each of our processes starts and ends."""

import ctypes
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from expertd.errors import ExpertdError

# Set by the supervisor to its own pid.
SUPERVISOR_VARIABLE = "EXPERTD_SUPERVISOR_PID"
# The longest that SIGTERM waits for open requests.
DRAIN_SECONDS = 25
_PR_SET_PDEATHSIG = 1


class Terminated(KeyboardInterrupt):
    """SIGTERM, as opposed to Ctrl-C."""


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def run(main: Callable[[], None], log_level: str) -> NoReturn:
    """Runs `main`, in which SIGINT and SIGTERM raise KeyboardInterrupt, and ends the process."""
    _die_with_supervisor()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("expertd").setLevel(log_level.upper())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _terminate)
    status = 1
    try:
        main()
        status = 0
    except KeyboardInterrupt:
        status = 0
    except ExpertdError as error:
        print(f"error: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        # A thread that returns from C++ while the interpreter is being torn down aborts the process.
        os._exit(status)


def _die_with_supervisor() -> None:
    if (supervisor := os.environ.pop(SUPERVISOR_VARIABLE, None)) is not None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(supervisor):  # it died before the line above
            os._exit(1)
