"""The feed-forward sublayers: a dense MLP, and a gate with its experts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from expertd.models.finder import Finder
from expertd.models.moe import Experts, Pending
from expertd.models.state import StepInputs
from expertd.models.sublayers.body import BodySpec, Finish, SublayerBody, SublayerLoader
from expertd.models.sublayers.expert_layouts import ExpertLayout, find_expert_layer, per_expert, stacked
from expertd_kernels import Activation, Array, Expert, ExpertShape, Norm, Scoring
from expertd_kernels.native import repacked_expert

_SIGMOID: Scoring = Scoring(sigmoid=True, normalize=False)


@dataclass(frozen=True)
class Mlp(BodySpec):
    """An expert that every token takes. It runs in the router, on the experts' kernels."""

    module: str
    intermediate_size: int
    activation: Activation
    gated: bool = True
    joined: bool = False  # whether gate and up are one `input_linear`, as in Granite
    output_gate: str | None = None  # the module whose sigmoid weights it

    @property
    def scratch(self) -> int:
        return 2 * self.intermediate_size

    def find(self, tensors: Finder) -> None:
        module, size = self.module, self.intermediate_size
        if self.joined:
            both = tensors.linear(f"{module}.input_linear", 2 * size)
            tensors.add_projection("gate_proj", both.rows(0, size))
            tensors.add_projection("up_proj", both.rows(size, size))
        else:
            for role in ("gate_proj", "up_proj") if self.gated else ("up_proj",):
                tensors.add_projection(role, tensors.linear(f"{module}.{role}", size))
        down = f"{module}.output_linear" if self.joined else f"{module}.down_proj"
        tensors.add_projection("down_proj", tensors.linear(down, tensors.hidden_size, size))
        if self.output_gate:
            tensors.add_projection("output_gate", tensors.linear(self.output_gate, 1), quantizable=False)

    def load(self, load: SublayerLoader) -> SublayerBody:
        return _DenseLayer(DenseExpert(self, load), load)


class DenseExpert:
    def __init__(self, spec: Mlp, load: SublayerLoader) -> None:
        self._kernels, matrices = load.kernels, load.found.matrices
        up, down = (load.dense.weight(matrices[role]) for role in ("up_proj", "down_proj"))
        gate = load.dense.weight(matrices["gate_proj"]) if spec.gated else None
        shape = ExpertShape(1, up.shape[1], spec.intermediate_size, up.shape[1], spec.gated, spec.activation)
        self._table = load.kernels.expert_table(shape, [one.encoding for one in (gate or up, up, down)])
        self._table.put(0, repacked_expert(load.kernels, Expert(gate, up, down)))
        self._table.flush()
        self._table.warm_up()
        self._gate = load.optional_matrix("output_gate")

    def __call__(self, x: Array) -> Array:
        y = self._kernels.dense_expert(x, self._table)
        return y if self._gate is None else y * self._kernels.gate(x, self._gate, None, 1, _SIGMOID)[2]


class _DenseLayer(SublayerBody):
    def __init__(self, mlp: DenseExpert, load: SublayerLoader) -> None:
        self._kernels, self._mlp = load.kernels, mlp
        self._norm, self._scale = load.norm("norm"), load.residual_scale

    def __call__(self, x: Array, out: Array, state: None, step: StepInputs, experts: Experts) -> None:
        self._kernels.add(out, self._mlp(self._kernels.normalize(x, self._norm)), self._scale)


@dataclass(frozen=True)
class Moe(BodySpec):
    """Where there are several names or layouts, a checkpoint may use any."""

    shape: ExpertShape
    top_k: int
    scoring: Scoring
    shared: Mlp | None = None
    module: str = "mlp"  # with the gate and the experts, as transformers now names it
    gates: tuple[str, ...] = ("mlp.gate",)
    layouts: tuple[ExpertLayout, ...] = (per_expert("mlp.experts"), stacked("mlp.experts"))
    gate_bias: bool = False
    latent: bool = False  # whether the experts work between two projections, at a width of their own

    @property
    def scratch(self) -> int:
        return 2 * self.top_k * self.shape.hidden_size + (self.shared.scratch if self.shared else 0)

    def find(self, tensors: Finder) -> None:
        gate, count, width = tensors.first(*self.gates), self.shape.experts, self.shape.hidden_size
        tensors.add_projection("gate", tensors.linear(gate, count, bias=self.gate_bias), quantizable=False)
        if self.scoring.sigmoid:
            ending = ".e_score_correction_bias"
            owner = tensors.first(gate, gate.rpartition(".")[0], ending=ending)
            tensors.add_vector("choice_bias", owner + ending, count)
        if self.shared:
            self.shared.find(tensors)
        if self.latent:
            back = tensors.linear(f"{self.module}.fc2_latent_proj", tensors.hidden_size, width)
            tensors.add_projection("to_latent", tensors.linear(f"{self.module}.fc1_latent_proj", width))
            tensors.add_projection("from_latent", back)
        tensors.found.experts = find_expert_layer(tensors, self.shape, self.layouts)

    def load(self, load: SublayerLoader) -> SublayerBody:
        return SparseBlock(self, load)


class _Gate:
    def __init__(self, spec: Moe, load: SublayerLoader) -> None:
        self._kernels, self._matrix, self._top_k = load.kernels, load.matrix("gate"), spec.top_k
        self._scoring = spec.scoring._replace(bias=load.optional_vector("choice_bias"))

    def __call__(self, x: Array, norm: Norm | None) -> tuple[Array, Array, Array]:
        return self._kernels.gate(x, self._matrix, norm, self._top_k, self._scoring)


@contextlib.contextmanager
def _meanwhile(pending: Pending) -> Iterator[None]:
    """For work that is done while the workers compute. If it fails, their replies are still read."""
    try:
        yield
    except BaseException:
        pending.result()
        raise


class SparseBlock(SublayerBody):
    def __init__(self, spec: Moe, load: SublayerLoader) -> None:
        self.spec, self.index, self.gate = spec, load.expert_layer, _Gate(spec, load)
        self.shared = DenseExpert(spec.shared, load) if spec.shared else None
        self._kernels, self._norm, self._scale = load.kernels, load.optional_norm("norm"), load.residual_scale
        self._to_latent, self._from_latent = map(load.optional_matrix, ("to_latent", "from_latent"))

    def __call__(self, x: Array, out: Array, state: None, step: StepInputs, experts: Experts) -> Finish:
        kernels = self._kernels
        x, ids, weights = self.gate(x, self._norm)
        rows = x if self._to_latent is None else kernels.linear(x, self._to_latent)
        pending = experts.submit(self.index, rows, ids, weights)
        if self.shared:
            with _meanwhile(pending):
                kernels.add(out, self.shared(x), self._scale)
        if (from_latent := self._from_latent) is None:
            return partial(pending.result, out, self._scale)
        return lambda: kernels.linear_add(out, pending.result(), from_latent, self._scale)


@dataclass(frozen=True)
class ParallelMoe(Moe):
    """Gemma 4's. The gate, the experts and the dense MLP have their own norms, and each expert a scale."""

    def find(self, tensors: Finder) -> None:
        super().find(tensors)
        tensors.add_vector("gate_norm", "router.scale", tensors.hidden_size)
        tensors.add_vector("expert_scales", "router.per_expert_scale", self.shape.experts)
        tensors.add_norm("before_dense", "pre_feedforward_layernorm")
        tensors.add_norm("after_dense", "post_feedforward_layernorm_1")
        tensors.add_norm("before_experts", "pre_feedforward_layernorm_2")
        tensors.add_norm("after_experts", "post_feedforward_layernorm_2")

    def load(self, load: SublayerLoader) -> SublayerBody:
        return _ParallelBlock(self, load)


class _ParallelBlock(SublayerBody):
    def __init__(self, spec: ParallelMoe, load: SublayerLoader) -> None:
        assert spec.shared
        self._kernels, self._index = load.kernels, load.expert_layer
        self._gate, self._dense = _Gate(spec, load), DenseExpert(spec.shared, load)
        gain = load.floats("gate_norm") * spec.shape.hidden_size**-0.5
        self._gate_norm: Norm = Norm(load.kernels.upload(gain), load.norm_eps)
        self._expert_scales = load.vector("expert_scales")
        self._before_dense, self._after_dense = load.norm("before_dense"), load.norm("after_dense")
        self._before_experts, self._after_experts = load.norm("before_experts"), load.norm("after_experts")

    def __call__(self, x: Array, out: Array, state: None, step: StepInputs, experts: Experts) -> Finish:
        add, normalize = self._kernels.add, self._kernels.normalize
        rows, dense_rows = normalize(x, self._before_experts), normalize(x, self._before_dense)
        _, ids, weights = self._gate(x, self._gate_norm)
        pending = experts.submit(self._index, rows, ids, weights * self._expert_scales[ids])
        with _meanwhile(pending):
            add(out, normalize(self._dense(dense_rows), self._after_dense), 1.0)
        return lambda: add(out, normalize(pending.result(), self._after_experts), 1.0)
