"""Gated DeltaNet and Mamba 2. Each is a projection, a short convolution, a scan, and a gated norm."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from expertd.models.finder import Finder
from expertd.models.mixers.mixer import Mixer
from expertd.models.state import PoolSizes, StateSizes, StepInputs
from expertd.models.sublayers.body import BodySpec, SublayerBody, SublayerLoader
from expertd_kernels import Activation, Array, Format, Scan, ScanShape


@dataclass(frozen=True)
class Recurrence(BodySpec):
    module: str
    shape: ScanShape
    taps: int
    activation: Activation = Activation.SILU  # of the convolution
    stores_rates: bool = False  # whether `A_log` is already `-exp(A_log)`

    @property
    def values(self) -> int:
        return self.shape.heads * self.shape.value_dim

    @property
    def history_size(self) -> int:
        return (self.taps - 1) * self.shape.channels

    @property
    def scratch(self) -> int:
        return 3 * self.shape.channels + 5 * self.values

    def state_sizes(self, format: Format) -> StateSizes:
        return StateSizes(recurrent=4 * (self.history_size + self.shape.slot_size))

    def find(self, tensors: Finder) -> None:
        tensors.add_vector("convolution", f"{self.module}.conv1d.weight", self.shape.channels, 1, self.taps)
        tensors.add_vector("rates", f"{self.module}.A_log", self.shape.heads)
        tensors.add_vector("step_bias", f"{self.module}.dt_bias", self.shape.heads)


class _RecurrentState(NamedTuple):
    history: Array
    memory: Array


class _RecurrentMixer(Mixer):
    def __init__(self, spec: Recurrence, load: SublayerLoader) -> None:
        super().__init__(load)
        self._spec, self._convolution = (
            spec,
            load.convolution("convolution")._replace(activation=spec.activation),
        )
        rates = load.kernels.upload(
            load.floats("rates") if spec.stores_rates else -np.exp(load.floats("rates"))
        )
        self._scan: Scan = Scan(spec.shape, rates, load.vector("step_bias"), load.optional_vector("skip"))

    def new_state(self, pools: PoolSizes, format: Format) -> _RecurrentState:
        sizes = self._spec.history_size, self._spec.shape.slot_size
        return _RecurrentState(*(self._kernels.state(pools.slots, size) for size in sizes))

    def _recur(self, x: Array, steps: Array, state: _RecurrentState, step: StepInputs) -> Array:
        assert step.slots
        x = self._kernels.convolve(x, self._convolution, state.history, step.slots)
        return self._kernels.scan(x, steps, self._scan, state.memory, step.slots)


@dataclass(frozen=True)
class GatedDeltaNet(Recurrence):
    output_gate: Activation = Activation.SILU
    grouped: bool = False  # whether its projections are usually joined, with each key head's rows together

    def find(self, tensors: Finder) -> None:
        super().find(tensors)
        module, heads = self.module, self.shape.heads
        parts = {"in": {"qkv": self.shape.channels, "z": self.values}, "steps": {"b": heads, "a": heads}}
        for key, sizes in parts.items():
            joined, apart = (
                f"{module}.in_proj_{''.join(sizes)}",
                [f"{module}.in_proj_{name}" for name in sizes],
            )
            if self.grouped and tensors.first(joined, apart[1]) == joined:
                tensors.add_projection(f"grouped_{key}", tensors.linear(joined, sum(sizes.values())))
            else:
                tensors.add_projection(key, *map(tensors.linear, apart, sizes.values()))
        tensors.add_norm("head_norm", f"{module}.norm", self.shape.value_dim)
        tensors.add_projection("out", tensors.linear(f"{module}.out_proj", tensors.hidden_size, self.values))

    def load(self, load: SublayerLoader) -> SublayerBody:
        return _DeltaMixer(self, load)


class _DeltaMixer(_RecurrentMixer):
    def __init__(self, spec: GatedDeltaNet, load: SublayerLoader) -> None:
        super().__init__(spec, load)
        self._head_norm, self._output_gate = load.norm("head_norm", offset=0), spec.output_gate
        shape, sharing = spec.shape, spec.shape.heads // spec.shape.key_heads
        groups = {"in": [shape.key_dim] * 2 + [sharing * shape.value_dim] * 2, "steps": [sharing] * 2}
        self._projections = [
            (load.matrix(key), []) if key in load.found.matrices else (load.matrix(f"grouped_{key}"), sizes)
            for key, sizes in groups.items()
        ]

    def mix(self, x: Array, state: _RecurrentState, step: StepInputs) -> Array:
        kernels, channels = self._kernels, self._spec.shape.channels
        qkvz, steps = (
            self._ungrouped(kernels.linear(x, matrix, self._norm), sizes)
            for matrix, sizes in self._projections
        )
        y = self._recur(qkvz[:, :channels], steps, state, step)
        return kernels.activate(qkvz[:, channels:], self._output_gate, kernels.normalize(y, self._head_norm))

    def _ungrouped(self, projected: Array, sizes: list[int]) -> Array:
        """Each key head has a run of columns for each of `sizes`. This joins all heads' like runs."""
        if not sizes:
            return projected
        tokens, heads = len(projected), self._spec.shape.key_heads
        grouped, out = projected.reshape((tokens, heads, -1)), self._kernels.zeros(*projected.shape)
        for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)]):
            out[:, heads * start : heads * end] = grouped[..., start:end].reshape((tokens, -1))
        return out


@dataclass(frozen=True)
class Mamba2(Recurrence):
    bias: bool = False
    convolution_bias: bool = True

    def find(self, tensors: Finder) -> None:
        super().find(tensors)
        module, shape, values = self.module, self.shape, self.values
        outputs = values + shape.channels + shape.heads
        tensors.add_projection("in", tensors.linear(f"{module}.in_proj", outputs, bias=self.bias))
        if self.convolution_bias:
            tensors.add_vector("convolution_bias", f"{module}.conv1d.bias", shape.channels)
        tensors.add_vector("skip", f"{module}.D", shape.heads)
        tensors.add_group_norm("group_norm", f"{module}.norm", shape.key_heads, values // shape.key_heads)
        out = tensors.linear(f"{module}.out_proj", tensors.hidden_size, values, bias=self.bias)
        tensors.add_projection("out", out)

    def load(self, load: SublayerLoader) -> SublayerBody:
        return _MambaMixer(self, load)


class _MambaMixer(_RecurrentMixer):
    def __init__(self, spec: Mamba2, load: SublayerLoader) -> None:
        super().__init__(spec, load)
        self._in, self._group_norm = load.matrix("in"), load.group_norm("group_norm")

    def mix(self, x: Array, state: _RecurrentState, step: StepInputs) -> Array:
        values, heads = self._spec.values, self._spec.shape.heads
        projected = self._kernels.linear(x, self._in, self._norm)
        y = self._recur(projected[:, values:-heads], projected[:, -heads:], state, step)
        return self._group_norm(self._kernels.activate(projected[:, :values], Activation.SILU, y))
