"""Remote twins of a torch model's layers. Imported only for a caller who has torch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from expertd_client._layer import Layer

# The attributes under which DDP, torch.compile, FSDP and activation checkpointing keep a module.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_UNPREFIXED = "layer"
_PARTS = {"experts", "moe_prenorm"}


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Callable[[], Tensor], name: str, *inputs: Any) -> Tensor:
        context.layer = name
        # Without the clone it would be a view, which could not be changed in place.
        return output().clone() if context.needs_input_grad[2] else output()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            f"{context.layer} is served by expertd, which is inference only; it has no backward pass"
        )


def without_gradient(output: Tensor, name: str, *inputs: Any) -> Any:
    """A backward pass raises, where it would otherwise skip the layer in silence."""
    anchor = torch.empty(0, requires_grad=any(getattr(one, "requires_grad", False) for one in inputs))
    return _InferenceOnly.apply(lambda: output, name, anchor, *inputs)  # type: ignore[no-untyped-call]


class Twin(nn.Module):
    """A remote stand-in with the original module's signature. Auxiliary losses are zero."""

    def __init__(self, layer: "Layer", original: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.training = original.training
        self._trainable = any(weights.requires_grad for weights in original.parameters())

    def remote(self, x: Tensor, *inputs: Any, **options: Any) -> Tensor:
        """Its output needs a gradient whenever the original's would, so no training skips it in silence."""
        if self._trainable and torch.is_grad_enabled() and not x.requires_grad:
            x = x.detach().requires_grad_()
        return self.layer(x, *inputs, **options)

    def extra_repr(self) -> str:
        return repr(self.layer)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, add_noise: bool = False, noise_mult: float = 1.0
    ) -> Any:
        _refuse(add_noise=add_noise)
        return self.remote(x, mask)


class WithLosses(NamedTuple):
    outputs: Tensor
    total_aux_loss: Tensor
    balance_loss: Tensor
    router_z_loss: Tensor


class StTwin(Twin):
    def forward(self, x: Tensor, noise_gates: bool = False, noise_mult: float = 1.0) -> Any:  # type: ignore[override]
        _refuse(noise_gates=noise_gates)
        seed = int(torch.randint(2**62, (), device="cpu"))  # so that it follows torch.manual_seed
        return WithLosses(self.remote(x, seed=seed), *x.new_zeros(3))


class TutelTwin(Twin):
    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        gate_index: int | None = None,
        capacity_factor: float | None = None,
        top_k: int | None = None,
        reserve_dims: int = 1,
        **parallelism: Any,
    ) -> Any:
        """As in Tutel, an override of 0 means no override."""
        _refuse(reserve_dims=reserve_dims != 1)
        y: Any = self.remote(
            input, gate_index=gate_index, top_k=top_k or None, capacity_factor=capacity_factor or None
        )
        self.l_aux = y.l_aux = input.new_zeros(())
        return y


class ScatterTwin(Twin):
    def forward(self, x: Tensor, expert_p: Tensor, expert_idxs: Tensor) -> Any:  # type: ignore[override]
        return self.remote(x, expert_idxs=expert_idxs, expert_p=expert_p)


_TWINS: dict[str, type[Twin]] = {
    "st-moe": StTwin,
    "st-moe-block": StTwin,
    "tutel": TutelTwin,
    "scattermoe": ScatterTwin,
}


def attach(model: nn.Module, layers: Sequence["Layer"]) -> nn.Module:
    """Changes nothing unless every layer has its place. Of two for one place, the nearer name gets it."""
    modules = {path: one for path, one in model.named_modules(remove_duplicate=False) if _is_moe(one)}
    claims: dict[str, list[tuple[int, Layer]]] = {}
    for layer in layers:
        distance, places = _places(layer.info.name, list(modules))
        if len(places) != 1:
            raise ValueError(
                f"the model has no one MoE module for {layer.info.name}; name the layers to attach"
            )
        claims.setdefault(places[0], []).append((distance, layer))
    twins = {}
    for place, candidates in claims.items():
        nearest, *others = (
            layer for distance, layer in candidates if distance == min(d for d, _ in candidates)
        )
        if others:
            raise ValueError(
                f"{nearest.info.name} and {others[0].info.name} both fit {place}; name the one to attach"
            )
        twins[place] = _TWINS.get(nearest.info.platform, Twin)(nearest, modules[place])
    for place, twin in twins.items():
        if not place:
            return twin
        model.set_submodule(place, twin)
    return model


def _is_moe(module: nn.Module) -> bool:
    return isinstance(module, Twin) or bool(_PARTS & dict(module.named_children()).keys())


def _places(name: str, paths: list[str]) -> tuple[int, list[str]]:
    """Returns the distance of the best matching paths, and those paths. Prefixes may differ."""

    def bare(text: str) -> str:
        return "".join(
            f".{part}" for part in text.replace("/", ".").split(".") if part and part not in _WRAPPERS
        )

    outermost = [
        path
        for path in paths
        if not any(path.startswith(f"{other}.".lstrip(".")) for other in paths if other != path)
    ]
    nearest_first = [
        [path for path in outermost if path == name],
        [path for path in outermost if bare(path) == bare(name)],
        [path for path in outermost if bare(path).endswith(bare(name)) or bare(name).endswith(bare(path))],
        outermost if name == _UNPREFIXED else [],
    ]
    return next(((distance, found) for distance, found in enumerate(nearest_first) if found), (0, []))


def _refuse(**asked: bool) -> None:
    for name in (name for name, wanted in asked.items() if wanted):
        raise ValueError(f"a served layer does not take {name}")
