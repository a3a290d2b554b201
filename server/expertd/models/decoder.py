"""The one decoder. T is a step's tokens, from any number of sequences."""

from collections.abc import Sequence
from typing import Any, cast

from expertd.models.dense import DenseLoader
from expertd.models.finder import FoundTensors
from expertd.models.moe import Experts, Forward
from expertd.models.spec import ModelSpec
from expertd.models.state import PoolSizes, StepInputs
from expertd.models.sublayers.body import SublayerBody, SublayerLoader
from expertd.models.sublayers.residual import Residual
from expertd.models.tensor_map import ModelTensors
from expertd_kernels import Activation, Array, Norm


def sublayer_loader(
    spec: ModelSpec, dense: DenseLoader, found: FoundTensors, expert_layer: int = 0
) -> SublayerLoader:
    return SublayerLoader(dense, found, spec.norm_eps, spec.norm_offset, spec.scales.residual, expert_layer)


class Decoder:
    def __init__(self, spec: ModelSpec, tensors: ModelTensors, dense: DenseLoader) -> None:
        self.spec, self.kernels, self.format = spec, dense.kernels, tensors.format
        outer = sublayer_loader(spec, dense, tensors.outer)
        self._embedding = outer.matrix("embedding")
        self.bodies: list[SublayerBody] = []
        self._residuals: list[Residual] = []
        expert_layers = 0
        for (_, sublayer), found in zip(spec.sublayers, tensors.sublayers, strict=True):
            load = sublayer_loader(spec, dense, found, expert_layers)
            self.bodies.append(sublayer.body.load(load))
            self._residuals.append(sublayer.residual.load(load))
            if found.experts:
                expert_layers += 1
        self._final, self.norm = spec.final.load(outer), outer.optional_norm("norm")
        self._head = outer.optional_matrix("head") or self._embedding
        self.lookups = [body.lookup for body in self.bodies if body.lookup]

    def new_states(self, pools: PoolSizes) -> list[Any]:
        return [body.new_state(pools, self.format) for body in self.bodies]

    def forward(self, step: StepInputs, states: Sequence[Any], experts: Experts) -> Array:
        """Computes the hidden states `[T, streams * D]` of the step's tokens, and adds these to `states`."""
        forward = self.start(step, states, experts)
        try:
            while True:
                next(forward)
        except StopIteration as end:
            return cast(Array, end.value)

    def start(self, step: StepInputs, states: Sequence[Any], experts: Experts) -> Forward:
        hidden = self.embed(step.tokens)
        for residual, body, state in zip(self._residuals, self.bodies, states, strict=True):
            branch = residual.enter(hidden)
            if finish := body(branch.x, branch.out, state, step, experts):
                yield
                finish()
            residual.leave(hidden, branch)
        return hidden

    def logits(self, hidden: Array) -> Array:
        return self.unembed(self._final.enter(hidden).x, self.norm)

    def unembed(self, x: Array, norm: Norm | None = None) -> Array:
        kernels, scale, cap = self.kernels, self.spec.scales.logits, self.spec.scales.softcap
        if not cap:
            return kernels.linear(x, self._head, norm, scale)
        return kernels.activate(kernels.linear(x, self._head, norm, scale / cap), Activation.TANH) * cap

    def embed(self, tokens: Array) -> Array:
        rows, streams = (
            self.kernels.embed(self._embedding, tokens, self.spec.scales.embedding),
            self.spec.streams,
        )
        if streams == 1:
            return rows
        hidden = self.kernels.zeros(len(rows), streams * rows.shape[1])
        hidden.reshape((len(rows), streams, -1))[:] = rows[:, None]
        return hidden
