"""Keeps a running server's processes alive."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import NoReturn

import expertd_client
from expertd.runtime.errors import ExpertdError
from expertd.supervisor.children import Child

log = logging.getLogger("expertd.serve")
POLL_SECONDS = 0.25
# Silence is counted in health checks and not in seconds, since the whole host may have been suspended.
_POLLS_A_CHECK, _MAX_MISSED_CHECKS = 8, 5
_POLLS_AFTER_A_GOOD_CHECK = 24  # a check wakes every process
_CHECKS_TO_FIND_A_ROUTER = 10  # in which a router is not blamed for being unknown to a new front end


def require_alive(children: Sequence[Child]) -> None:
    for child in children:
        if ending := child.ending():
            raise ExpertdError(f"{ending}, so the server stops")


def watch(
    client: expertd_client.Client, front: Child, routers: Sequence[Child], workers: Sequence[Child]
) -> NoReturn:
    """Replaces each that ends, and kills each that has stopped answering."""
    children = [front, *routers, *workers]
    silence = Counter[int]()  # missed checks, by pid
    found_by = dict.fromkeys(routers, front.pid)  # the last front end that has found each
    excuses = Counter[Child]()  # its successor's tries so far
    while True:
        for _ in range(_POLLS_A_CHECK if silence.total() else _POLLS_AFTER_A_GOOD_CHECK):
            time.sleep(POLL_SECONDS)
            for child in children:
                child.restart_if_ended()
        heard, expected = _check_health(client, front, routers, workers)
        for router in routers:
            if router.pid in heard:
                found_by[router], excuses[router] = front.pid, 0
            elif found_by[router] != front.pid and excuses[router] < _CHECKS_TO_FIND_A_ROUTER:
                expected = [child for child in expected if child is not router]
                excuses[router] += 1
        for child in expected:
            if child.pid in heard:
                silence[child.pid] = 0
            elif child.has_answered() or child.is_stopped():
                silence[child.pid] += 1
            if silence[child.pid] == _MAX_MISSED_CHECKS:
                log.warning("%s (pid %d) has stopped answering, so it is killed", child.name, child.pid)
                child.kill()
        silence = Counter({child.pid: silence[child.pid] for child in children})


def _check_health(
    client: expertd_client.Client, front: Child, routers: Sequence[Child], workers: Sequence[Child]
) -> tuple[set[int], list[Child]]:
    """The pids that answer, and the children that should. Nothing is known of those behind a silent one."""
    try:
        cluster = client.cluster()
    except expertd_client.Unavailable:
        return {front.pid}, [front, *routers]
    except expertd_client.TransportError:
        return set(), [front]
    except expertd_client.ExpertdError:
        return {front.pid}, [front]
    heard = {front.pid, *(one.pid for one in cluster.routers), *(one.pid for one in cluster.workers)}
    return heard, [front, *routers, *workers]
