"""Really stops one thread of a process that a test has started, while its other threads go on."""

import contextlib
import ctypes
import os
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pytest

_SEIZE, _INTERRUPT, _WAIT_ALL = 0x4206, 0x4207, 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _ptrace(request, thread):
    if _libc.ptrace(ctypes.c_long(request), ctypes.c_long(thread), None, None):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def frozen(thread):
    """Takes the thread's id. Its tracer has to reap it if it dies, and frees it by ending."""

    def trace():
        try:
            _ptrace(_SEIZE, thread)
            _ptrace(_INTERRUPT, thread)
            stopped.set_result(os.waitpid(thread, _WAIT_ALL))
        except OSError as error:
            stopped.set_exception(error)
            return
        with contextlib.suppress(ChildProcessError):
            while not over.wait(0.05):
                os.waitpid(thread, _WAIT_ALL | os.WNOHANG)

    stopped, over, tracer = Future(), threading.Event(), threading.Thread(target=trace)
    tracer.start()
    try:
        if isinstance(stopped.exception(), PermissionError):
            pytest.skip("this host forbids ptrace")
        stopped.result()
        yield
    finally:
        over.set()
        tracer.join()


def busiest_thread(pid, work=lambda: time.sleep(0.2)):
    """The one that runs longest during `work`."""

    def nanoseconds():
        taken = {}
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                taken[int(task.name)] = int((task / "schedstat").read_text().split()[0])
        return taken

    before = nanoseconds()
    work()
    after = nanoseconds()
    return max(before.keys() & after.keys(), key=lambda thread: after[thread] - before[thread])
