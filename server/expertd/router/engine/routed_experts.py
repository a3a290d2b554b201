"""Records which experts a forward pass's tokens choose, for the requests that ask."""

from collections import defaultdict
from typing import NamedTuple, Self

from expertd.models.moe import Experts, Pending
from expertd_kernels import Array, Host, Kernels


class Route(NamedTuple):
    """The experts that one position chose."""

    experts: list[int]  # every MoE layer's in turn, best first
    counts: list[int]  # how many of them belong to each layer


class RouteRecorder:
    """One forward pass's choices. They stay on the device until the pass is over."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._recorded: defaultdict[int, list[Array]] = defaultdict(list)
        self._layers: list[Host] = []

    def record(self, layer: int, ids: Array) -> None:
        """`ids[T, k]` are best first. A layer's rows may come in several calls."""
        self._recorded[layer].append(ids)

    def afresh(self) -> Self:
        """For a graph, each of whose replays fills the same arrays."""
        self._layers = []
        return self

    def route(self, row: int) -> Route:
        if not self._layers:
            kernels = self._kernels
            self._layers = [kernels.download(kernels.concatenate(parts)) for parts in self._recorded.values()]
        chosen = [[id for id in ids[row].tolist() if id >= 0] for ids in self._layers]
        return Route([id for ids in chosen for id in ids], [len(ids) for ids in chosen])


class RecordedExperts(NamedTuple):
    """Passes each call on, and records its ids."""

    experts: Experts
    recorder: RouteRecorder

    def submit(self, layer: int, x: Array, ids: Array, weights: Array) -> Pending:
        self.recorder.record(layer, ids)
        return self.experts.submit(layer, x, ids, weights)
