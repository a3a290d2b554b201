"""The only use of gRPC's private API. A test fails when that changes."""

import grpc._common


def poll_signals_rarely() -> None:
    """A thread that waits on a stream wakes to look for signals, by default ten times a second.

    Nothing else depends on that interval, since a message wakes the thread itself.
    """
    grpc._common.MAXIMUM_WAIT_TIMEOUT = 5.0
