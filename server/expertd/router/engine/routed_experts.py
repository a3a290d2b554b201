"""Notes which experts a pass's tokens choose, for the requests that ask."""

from collections import defaultdict

from expertd.router.engine.scheduler import Chunk
from expertd.router.engine.sequence import Route
from expertd.router.sampling.sampler import ChunkOutput
from expertd.weights.experts import Experts, Pending
from expertd_kernels import Array, Kernels
from expertd_kernels.weights import Host


class RouteRecorder:
    """One forward pass's choices. They stay on the device until the pass is over."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._noted: defaultdict[int, list[Array]] = defaultdict(list)
        self._layers: list[Host] = []

    def note(self, layer: int, ids: Array) -> None:
        """`ids[T, k]`, best first. A layer's rows may come in several calls."""
        self._noted[layer].append(ids)

    def fill(self, result: ChunkOutput, chunk: Chunk, first_row: int) -> None:
        """Adds what the chunk's request asked for to a result that already has its token."""
        sequence, shift = chunk.sequence, first_row - chunk.start
        positions = range(sequence.unrouted.start, min(chunk.end, sequence.unrouted.stop))
        result.prompt_routes = [self._route(position + shift) for position in positions]
        if sequence.request.return_experts and result.token is not None:
            result.route = self._route(chunk.end - 1 + shift)

    def _route(self, row: int) -> Route:
        if not self._layers:
            kernels = self._kernels
            self._layers = [kernels.download(kernels.concatenate(parts)) for parts in self._noted.values()]
        chosen = [[id for id in ids[row].tolist() if id >= 0] for ids in self._layers]
        return Route([id for ids in chosen for id in ids], [len(ids) for ids in chosen])


class RecordedExperts:
    """Passes each call on, and notes its ids."""

    def __init__(self, experts: Experts, routes: RouteRecorder) -> None:
        self._experts, self._routes = experts, routes

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        self._routes.note(layer, ids)
        return self._experts.submit(layer, x, ids, weights)

    def confirm(self) -> None:
        self._experts.confirm()
