"""Runs decode steps from graphs, and hands all other steps to the eager runner."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from expertd.links.steps import StepOrder
from expertd.models.moe import Experts
from expertd.models.sublayers.feed_forward import Moe
from expertd.router.cluster.member import Member
from expertd.router.cluster.table import RoutingTable
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.dispatch.exchange import Exchange
from expertd.router.dispatch.host_calls import HostCalls
from expertd.router.engine.routed_experts import RecordedExperts, RouteRecorder
from expertd.router.engine.runner import ModelRunner
from expertd.router.engine.sequence import Chunk
from expertd.router.engine.step import ChunkInput, ChunkOutput, PreparedStep, Runner, read_outputs
from expertd.router.graphs.padded_step import Drawn, ExpertPath, PaddedStep, StepShape, StepShapes, padding
from expertd_kernels import Host, Sampling
from expertd_kernels.on_device import DeviceKernels, Graph, sampling_settings

log = logging.getLogger("expertd.router")
_GREEDY = Sampling(0.0, 0, 1.0, 0.0)
_COMPARED_LOGITS = 1024  # of each row
_TOLERANCE = 1e-3  # of the largest logit. The same kernels run on the same shapes.


@dataclass
class _Captured:
    graph: Graph
    drawn: Drawn
    is_proven: bool = False  # on a real step


class DecodeRunner(Runner):
    def __init__(self, eager: ModelRunner, dispatcher: Dispatcher, *, graphs: bool) -> None:
        """Without `graphs`, the same padded steps are launched one kernel after another."""
        self._eager, self._dispatcher = eager, dispatcher
        self._decoder, self._kernels = eager.decoder, cast(DeviceKernels, eager.decoder.kernels)
        self._uses_graphs = graphs and self._kernels.new_graph() is not None
        self._shapes = StepShapes(eager.limits)
        self._largest = self._shapes.sizes[-1]
        (self._top_k,) = {body.top_k for body in self._decoder.spec.bodies if isinstance(body, Moe)}
        self._logits = self._kernels.zeros(self._largest, self._decoder.spec.vocab_size)
        self._host_calls = HostCalls(dispatcher, self._largest, self._top_k)
        self._members: tuple[Member, ...] = ()
        self._exchange: Exchange | None = None
        self._captured: dict[tuple[ExpertPath, StepShape], _Captured | None] = {}  # None: it runs eagerly
        self._cold: list[StepShape] = []
        self._loading_table: RoutingTable | None = None  # the warm-up waits for the next

    @property
    def is_warm(self) -> bool:
        table = self._dispatcher.membership.current_table
        if table is None or table is self._loading_table:
            return True  # for now
        return table.members == self._members and not self._cold

    def warm_up(self, experts: Experts) -> None:
        """Captures and checks one graph. The largest comes first, so that the others fit in its memory."""
        table = self._routing_table()
        if not self._cold:
            return
        shape = self._cold.pop()
        with self._path(table, experts) as path:
            if self._is_passing(path):
                self._loading_table = table
                self._cold.append(shape)
            elif self._uses_graphs:
                self._graph_for(self._pad([], shape, [], token=1), path)
            else:
                self._rehearse(shape, path)

    def can_interrupt(self, chunks: list[Chunk]) -> bool:
        return not _is_decode(chunks)

    def prepare(self, chunks: list[Chunk]) -> PreparedStep:
        if not _is_decode(chunks) or not (shape := self._shapes.holding(chunks)):
            return self._eager.prepare(chunks)
        wanted = list(map(ChunkInput.of, chunks, range(len(chunks))))
        draws = [one.sampling[0].how for one in wanted if one.sampling and not one.scored_rows]
        if len(draws) < len(chunks):
            return self._eager.prepare(chunks)
        return partial(self._execute, self._pad(chunks, shape, draws), wanted)

    def _execute(
        self, step: PaddedStep, wanted: list[ChunkInput], experts: Experts, meanwhile: Callable[[], None]
    ) -> list[ChunkOutput]:
        with (
            self._path(self._routing_table(), experts) as path,
            self._launched(step, path, self._graph_for(step, path)) as drawn,
        ):
            if path is self._exchange:  # otherwise the device has all but finished
                meanwhile()
            tokens = self._kernels.download(drawn.tokens)[: step.rows].tolist()
        routes = drawn.routes.afresh() if any(one.wants_routes for one in wanted) else None
        return read_outputs(wanted, lambda _: self._logits[: step.rows], self._eager.sampler, routes, tokens)

    def _pad(
        self, chunks: list[Chunk], shape: StepShape, draws: list[Sampling], token: int = 0
    ) -> PaddedStep:
        spare = shape.size - len(chunks)
        rows = chunks + [padding(self._eager.pools, token)] * spare
        settings = sampling_settings(draws + [_GREEDY] * spare)
        return PaddedStep(shape, len(chunks), self._eager.buffers.gather(rows, shape.width, settings))

    def _routing_table(self) -> RoutingTable:
        """Other workers need other graphs. An aborted communicator is freed only once its graphs are gone."""
        table = self._dispatcher.membership.table()
        if table.members != self._members:
            for key in [key for key in self._captured if key[0] is self._exchange]:
                if captured := self._captured.pop(key):
                    captured.graph.close()
            self._members, self._exchange = table.members, None
            self._cold = list(self._shapes)[: None if self._uses_graphs else 1]
            self._exchange = Exchange.of(self._dispatcher, table.members, self._largest, self._top_k)
        return table

    @contextlib.contextmanager
    def _path(self, table: RoutingTable, experts: Experts) -> Iterator[ExpertPath]:
        self._host_calls.through = experts
        with self._exchange.reserved(table) if self._exchange else contextlib.nullcontext() as reserved:
            yield self._exchange if self._exchange and reserved else self._host_calls

    def _is_passing(self, path: ExpertPath) -> bool:
        """Cut graphs are not worth capturing for the moments in which experts move."""
        return bool(self._exchange and path is not self._exchange and self._exchange.is_loading)

    @contextlib.contextmanager
    def _launched(
        self, step: PaddedStep, path: ExpertPath, captured: _Captured | None, *, trial: bool = False
    ) -> Iterator[Drawn]:
        """The block waits for the device."""
        self._eager.buffers.write(step.inputs)
        with path.running(StepOrder(step.shape.size, step.rows, self._top_k, bool(captured), trial)):
            if captured:
                captured.graph.replay()
            yield captured.drawn if captured else self._forward(step, path)

    def _forward(self, step: PaddedStep, experts: Experts) -> Drawn:
        """All that a graph holds."""
        routes, logits = RouteRecorder(self._kernels), self._logits[: step.shape.size]
        inputs, settings = self._eager.buffers.views(step.inputs)
        hidden = self._decoder.forward(inputs, self._eager.states, RecordedExperts(experts, routes))
        logits[:] = self._decoder.logits(hidden)
        return Drawn(self._kernels.draw(logits, settings), routes)

    def _graph_for(self, step: PaddedStep, path: ExpertPath) -> _Captured | None:
        """A graph is compared with an eager run when it is captured, and until that has been a real step."""
        if not self._uses_graphs or self._is_passing(path):
            return None
        key = path, step.shape
        if key not in self._captured:
            self._captured[key] = self._capture(step.shape, path)
        if (captured := self._captured[key]) and not captured.is_proven:
            if fault := self._compare(step, path, captured):
                self._captured[key] = _give_up(captured.graph, step.shape, fault)
            captured.is_proven = step.rows > 0
        return self._captured[key]

    def _rehearse(self, shape: StepShape, path: ExpertPath) -> PaddedStep:
        """Runs nothing but padding, which loads the kernels and makes all that is made lazily."""
        blank = self._pad([], shape, [])
        with self._launched(blank, path, None) as drawn:
            self._kernels.download(drawn.tokens)
        return blank

    def _capture(self, shape: StepShape, path: ExpertPath) -> _Captured | None:
        blank, graph = self._rehearse(shape, path), self._kernels.new_graph()
        assert graph
        try:
            with graph.capturing(), path.capturing(graph):
                return _Captured(graph, self._forward(blank, path))
        except RuntimeError as error:
            return _give_up(graph, shape, f"it cannot be captured: {error}")

    def _compare(self, step: PaddedStep, path: ExpertPath, captured: _Captured) -> str:
        """Says how a replay differs from an eager run. The replay is first, so it inherits nothing."""
        replayed, draws_rightly = self._trial(step, path, captured)
        eager, _ = self._trial(step, path, None)
        tolerance = _TOLERANCE * np.abs(eager[np.isfinite(eager)]).max(initial=0)
        if not np.allclose(replayed, eager, rtol=0, atol=tolerance, equal_nan=True):
            return "its logits differ from an eager step's"
        return "" if draws_rightly else "its tokens do not follow from its logits"

    def _trial(self, step: PaddedStep, path: ExpertPath, captured: _Captured | None) -> tuple[Host, bool]:
        kernels, logits, rows = self._kernels, self._logits[: step.shape.size], step.rows or step.shape.size
        logits[:] = np.inf
        with self._launched(step, path, captured, trial=True) as drawn:
            tokens = kernels.download(drawn.tokens)
        expected = kernels.download(kernels.draw(logits, self._eager.buffers.views(step.inputs)[1]))
        some = logits[:rows, :: -(-logits.shape[1] // _COMPARED_LOGITS)]
        return kernels.download(some).copy(), bool((tokens == expected).all())


def _give_up(graph: Graph, shape: StepShape, why: str) -> _Captured | None:
    graph.close()
    log.warning("the graph for %d rows and %d blocks falls back to eager: %s", *shape, why)
    return None


def _is_decode(chunks: list[Chunk]) -> bool:
    return all(chunk.end - chunk.start == 1 for chunk in chunks)
