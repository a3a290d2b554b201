"""Real threads, slow and stalled, under a watch that takes its looks as fast as the test says."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import time

import pytest

from expertd.runtime.watchdog import Activity, Watch, WatchedLock, activity_of, has_progressed
from tests.support.waiting import wait_for

_libc = ctypes.CDLL(None)


@contextlib.contextmanager
def running(work, end):
    """A thread that has entered `work`, which `end` makes return."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        end()
        thread.join()


def looks_at(thread, *, on_host, until=lambda first, last: True):
    """A run of looks, during which the thread has stayed in one call."""

    def look():
        time.sleep(0.02)
        return {0: activity_of(thread, (), on_host=on_host)}

    def steady():
        looks = [look(), look(), look()]
        while not until(looks[0][0], looks[-1][0]):
            looks.append(look())
        return len({one[0].marks for one in looks}) == 1 and looks

    return wait_for(steady)


def spinning():
    """One native call that burns processor time, as a long kernel does, and a wait for a GPU too."""
    lock = ctypes.c_int()
    _libc.pthread_spin_init(ctypes.byref(lock), 0)
    _libc.pthread_spin_lock(ctypes.byref(lock))
    return running(
        lambda: _libc.pthread_spin_lock(ctypes.byref(lock)),
        lambda: _libc.pthread_spin_unlock(ctypes.byref(lock)),
    )


def has_run(first, last):
    return last.user_ticks + last.system_ticks > first.user_ticks + first.system_ticks + 30


def test_a_thread_that_waits_for_a_lock_makes_no_progress():
    lock = WatchedLock()
    lock.acquire()
    with running(lock.acquire, lock.release) as thread:
        wait_for(lambda: lock.waiting == {thread})
        assert lock.holder is threading.current_thread() and not lock.acquire(blocking=False)
        wait_for(lambda: not has_progressed(looks_at(thread, on_host=True)))
    assert lock.holder is thread and not lock.waiting


def test_processor_time_is_progress_on_a_cpu_and_not_on_a_gpu():
    with spinning() as thread:
        assert has_progressed(looks_at(thread, on_host=True, until=has_run))
        assert not has_progressed(looks_at(thread, on_host=False))


def test_time_in_the_system_is_no_progress():
    assert not has_progressed([{0: Activity(1, 100, 0)}, {0: Activity(1, 140, 60)}])


def test_a_read_from_a_slow_file_is_progress():
    source, sink = os.pipe()
    _libc.fdopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(_libc.fdopen(source, b"r"))
    memory = ctypes.create_string_buffer(1 << 16)
    with running(lambda: _libc.fread(memory, 1, len(memory), stream), lambda: os.close(sink)) as thread:
        wait_for(lambda: not has_progressed(looks_at(thread, on_host=False)))
        before = {0: activity_of(thread, (), on_host=False)}
        os.write(sink, b"x")
        wait_for(lambda: has_progressed([before, {0: activity_of(thread, (), on_host=False)}]))
    _libc.fclose(stream)


def test_a_wait_for_a_compiler_is_progress():
    compiler = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with running(compiler.wait, compiler.stdin.close) as thread:
        time.sleep(0.1)
        assert has_progressed([{0: activity_of(thread, (), on_host=False)} for _ in range(2)])


@pytest.mark.parametrize(
    ("marks", "excused", "expected"),
    [
        ([1] * 30, 0, 15),  # ten intervals, and five of grace
        ([None] * 30, 0, None),  # there is no work
        ([n // 10 for n in range(60)], 0, None),
        ([1] * 14 + [2] * 30, 0, 29),
        ([1] * 40, 20, 25),
    ],
)
def test_a_watch_gives_its_verdict_after_the_timeout_and_a_grace(marks, excused, expected):
    def look():
        return {} if marks[turn] is None else {0: Activity(marks[turn])}

    watch, verdict = Watch("work", 10, look, lambda: turn < excused), None
    for turn in range(len(marks)):
        if watch.is_stuck():
            verdict = turn
            break
    assert verdict == expected


@pytest.mark.parametrize("held", ["threading.Lock()", "logging.lastResort.lock"])
def test_a_stuck_process_shows_its_stacks_and_exits_whatever_lock_is_held(held):
    program = f"""
import logging, threading
from expertd.runtime import watchdog
watchdog._LOGGING_SECONDS = 0.5 if "logging" in {held!r} else 60
main = threading.current_thread()
watchdog.watch("the work", 0.1, lambda: {{0: watchdog.activity_of(main, (), on_host=True)}})
def deadlocked():
    with {held}:
        threading.Event().wait()
deadlocked()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and "in deadlocked" in ended.stderr
