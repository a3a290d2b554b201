"""The one retry limit of a step, for generation and for single layers."""

import contextlib
import itertools

import numpy as np
import pytest

from expertd.links.base import LinkError
from expertd.links.local import LocalLink
from expertd.links.store import RendezvousStore
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.dispatch.failover import MAX_LOSSES, Failover
from expertd.router.engine.layer_batcher import LayerBatcher
from expertd.router.engine.sequence import EngineRequest, FinishReason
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

    def __init__(self, parts, deaths, at_once):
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


@pytest.mark.parametrize("at_once", [True, False], ids=["the call is sent again", "the step runs again"])
@pytest.mark.parametrize("ask", [generated, inferred])
def test_a_step_outlasts_eight_lost_workers_and_not_nine(tiny, ask, at_once):
    parts = Parts(tiny)
    expected = ask(parts, lambda: None)
    assert ask(parts, OneAtATime(parts, 8, at_once).replace) == expected
    with pytest.raises(Unavailable, match=r"one worker after another was lost on this step.*killed"):
        ask(parts, OneAtATime(parts, 9, at_once).replace)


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
