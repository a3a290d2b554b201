"""The one retry limit of a step, for generation and for single layers."""

import contextlib
import itertools
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import numpy as np
import pytest

from expertd.links.base import LinkError
from expertd.links.local import LocalLink
from expertd.links.store import RendezvousStore
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.dispatch.failover import MAX_LOSSES, Failover
from expertd.router.engine.sequence import EngineRequest, FinishReason
from expertd.router.layer_batcher import LayerBatcher
from expertd.runtime.errors import Unavailable, WorkerLost
from tests.support.engines import Parts, bits, generate

REQUEST = EngineRequest([5, 6, 7], max_tokens=2, logprobs=1)
X = np.random.default_rng(0).standard_normal((1, 4, 60), np.float32)


class DoomedLink(LocalLink):
    """It fails at its next reply, for as long as the shared list of deaths lasts."""

    def __init__(self, executor, deaths):
        super().__init__(executor)
        self._deaths = deaths

    def collect(self):
        if self._deaths:
            raise LinkError(self._deaths.pop())
        return super().collect()


class OneAtATime:
    """A membership in which a spare takes a lost worker's place: at once, or when `replace` is called."""

    def __init__(self, parts, deaths, at_once, deferred=False):
        self._deferred = deferred
        self._worker, self._deaths, self._names = parts.workers[0], ["killed"] * deaths, itertools.count()
        self._membership = Membership([8, 8], 1)
        parts.dispatcher = Dispatcher(parts.kernels, parts.dispatcher.shapes, self._membership)
        self.replace()
        if at_once:
            lose = self._membership.lose
            self._membership.lose = lambda *loss: (lose(*loss), self.replace())

    def replace(self):
        if not self._membership.present():
            store, link = RendezvousStore(), DoomedLink(self._worker.executor, self._deaths)
            link.deferred = self._deferred
            store.wait_closed = lambda timeout: False  # no reason will come
            member = Member(f"w{next(self._names)}", 0, "", "cpu", link, self._worker, store)
            member.refresh()
            self._membership.add(member)


def generated(parts, between_steps):
    engine = parts.engine()
    step = engine.step
    engine.step = lambda: (between_steps(), step())
    (outputs,) = generate(engine, [REQUEST])
    if outputs[-1].finish is FinishReason.UNAVAILABLE:
        raise Unavailable(outputs[-1].error)
    return bits(outputs)


def inferred(parts, between_steps):
    def serve():
        while not batcher.idle:
            between_steps()
            batcher.step()

    batcher, layer = LayerBatcher(parts.dispatcher, serve), parts.loaded.layers[0]
    return batcher.infer(layer, layer.check({"input": X}, {})).tolist()


@pytest.mark.parametrize(
    "how",
    [(True, False), (False, False), (True, True)],
    ids=["the call is sent again", "the step runs again", "replies are deferred"],
)
@pytest.mark.parametrize("ask", [generated, inferred])
def test_a_step_outlasts_eight_lost_workers_and_not_nine(tiny, ask, how):
    parts = Parts(tiny)
    expected = ask(parts, lambda: None)
    assert ask(parts, OneAtATime(parts, 8, *how).replace) == expected
    with pytest.raises(Unavailable, match=r"one worker after another was lost on this step.*killed"):
        ask(parts, OneAtATime(parts, 9, *how).replace)


def test_a_layers_request_that_loses_its_worker_lets_the_next_one_pass(tiny):
    parts = Parts(tiny)
    spare = OneAtATime(parts, 1, at_once=False)
    queued = threading.Semaphore(0)
    batcher = LayerBatcher(parts.dispatcher, queued.release)
    with ThreadPoolExecutor(2) as threads:
        answers = []
        for layer in parts.loaded.layers:
            answers.append(threads.submit(batcher.infer, layer, layer.check({"input": X}, {})))
            queued.acquire()
        batcher.step()
        spare.replace()
        batcher.step()
        finished = wait(answers, return_when=FIRST_COMPLETED).done
        batcher.step()
    assert finished == {answers[1]}
    assert answers[0].result().shape == X.shape


def test_each_step_has_the_whole_limit(tiny):
    def attempt(error):
        with failover.attempt():
            if error:
                raise error

    failover = Failover(Parts(tiny).dispatcher)
    for ending in (None, ValueError(), WorkerLost()):
        for _ in range(MAX_LOSSES):
            with pytest.raises(WorkerLost):
                attempt(WorkerLost())
        with contextlib.suppress(ValueError, Unavailable):
            attempt(ending)
    with pytest.raises(WorkerLost):
        attempt(WorkerLost())
