"""How a sublayer reads the residual stream, and how its output joins it."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from expertd.models.finder import Finder
from expertd.models.sublayers.body import SublayerLoader
from expertd_kernels import Activation, Array


class Branch(NamedTuple):
    x: Array  # the body's input
    out: Array  # which the body adds to
    weights: Array | None = None  # `[T, streams]`, of its output in each stream


class Residual:
    """`hidden += body(hidden)`."""

    def enter(self, hidden: Array) -> Branch:
        return Branch(hidden, hidden)

    def leave(self, hidden: Array, branch: Branch) -> None:
        """The body has added its output already."""


@dataclass(frozen=True)
class PreNorm:
    norm: str | None

    def find(self, tensors: Finder) -> None:
        if self.norm:
            tensors.add_norm("norm", self.norm)

    def load(self, load: SublayerLoader) -> Residual:
        return Residual()


@dataclass(frozen=True)
class Sandwich(PreNorm):
    """The output has a norm too. A `scalar` then multiplies the whole stream."""

    post_norm: str
    scalar: str | None = None

    def find(self, tensors: Finder) -> None:
        super().find(tensors)
        tensors.add_norm("post_norm", self.post_norm)
        if self.scalar:
            tensors.add_vector("scalar", self.scalar, 1)

    def load(self, load: SublayerLoader) -> Residual:
        return _SandwichResidual(load)


class _SandwichResidual(Residual):
    def __init__(self, load: SublayerLoader) -> None:
        self._kernels, self._norm = load.kernels, load.norm("post_norm")
        self._scalar = load.optional_vector("scalar")

    def enter(self, hidden: Array) -> Branch:
        return Branch(hidden, self._kernels.zeros(*hidden.shape))

    def leave(self, hidden: Array, branch: Branch) -> None:
        self._kernels.add(hidden, self._kernels.normalize(branch.out, self._norm), 1.0)
        if self._scalar is not None:
            hidden[:] = hidden * self._scalar


@dataclass(frozen=True)
class HyperConnection:
    """The hidden state is several streams. A body reads their gated mean, and adds to each by a weight."""

    module: str
    streams: int
    rank: int
    writes: bool = True  # the head only reads

    def find(self, tensors: Finder) -> None:
        module, width = self.module, self.streams * tensors.hidden_size
        tensors.add_group_norm("streams_norm", f"{module}.hc_norm", self.streams, tensors.hidden_size)
        down = [tensors.linear(f"{module}.input_mix_weight_down", self.rank, width)]
        if self.writes:
            down.append(tensors.linear(f"{module}.block_inject_weight", self.streams, width))
        tensors.add_projection("streams_down", *down)
        tensors.add_projection(
            "streams_up", tensors.linear(f"{module}.input_mix_weight_up", width, self.rank)
        )

    def load(self, load: SublayerLoader) -> Residual:
        return _StreamsResidual(self, load)


class _StreamsResidual(Residual):
    def __init__(self, spec: HyperConnection, load: SublayerLoader) -> None:
        self._kernels, self._spec, self._norm = load.kernels, spec, load.group_norm("streams_norm")
        self._down, self._up = load.matrix("streams_down"), load.matrix("streams_up")

    def enter(self, hidden: Array) -> Branch:
        kernels, streams, rank = self._kernels, self._spec.streams, self._spec.rank
        normed = self._norm(hidden)
        down = kernels.linear(normed, self._down, scale=1 / streams)
        gates = kernels.linear(kernels.activate(down[:, :rank], Activation.SILU), self._up)
        gated = kernels.activate(gates, Activation.SIGMOID, normed)
        x = gated.reshape((len(hidden), streams, -1)).sum(1) * (1 / streams)
        return Branch(x, kernels.zeros(*x.shape), kernels.activate(down[:, rank:], Activation.SIGMOID) * 2)

    def leave(self, hidden: Array, branch: Branch) -> None:
        assert branch.weights is not None
        self._kernels.add(
            hidden, (branch.out[:, None] * branch.weights[..., None]).reshape(hidden.shape), 1.0
        )


ResidualSpec: TypeAlias = PreNorm | HyperConnection
