"""Remote twins of a torch model's layers. Imported only for a caller who has torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from expertd_client._layer import Layer

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_UNPREFIXED, _PARTS = "layer", {"experts", "moe_prenorm"}


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Callable[[], Tensor], name: str, *inputs: Any) -> Tensor:
        context.layer = name
        return (
            call().clone() if context.needs_input_grad[2] else call()
        )  # a view could not be changed in place

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            f"{context.layer} is served by expertd, which is inference only; it has no backward pass"
        )


def without_gradient(call: Callable[[], Tensor], name: str, *inputs: Any) -> Any:
    """A backward pass raises, where it would otherwise skip the layer in silence."""
    anchor = torch.empty(0, requires_grad=any(getattr(one, "requires_grad", False) for one in inputs))
    return _InferenceOnly.apply(call, name, anchor, *inputs)  # type: ignore[no-untyped-call]


class Twin(nn.Module):
    """Called as the library's own module is. Auxiliary losses are zero."""

    def __init__(self, layer: "Layer") -> None:
        super().__init__()
        self.layer = layer

    def extra_repr(self) -> str:
        return repr(self.layer)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, add_noise: bool = False, noise_mult: float = 1.0
    ) -> Any:
        _refuse(add_noise=add_noise)
        return self.layer(x, mask)


class WithLosses(NamedTuple):
    outputs: Tensor
    total_aux_loss: Tensor
    balance_loss: Tensor
    router_z_loss: Tensor


class StTwin(Twin):
    def forward(self, x: Tensor, noise_gates: bool = False, noise_mult: float = 1.0) -> Any:  # type: ignore[override]
        _refuse(noise_gates=noise_gates)
        seed = int(torch.randint(2**62, (), device="cpu"))  # so that it follows torch.manual_seed
        return WithLosses(self.layer(x, seed=seed), *x.new_zeros(3))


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
        """As in Tutel, an override of 0 is none."""
        _refuse(reserve_dims=reserve_dims != 1)
        y: Any = self.layer(
            input, gate_index=gate_index, top_k=top_k or None, capacity_factor=capacity_factor or None
        )
        self.l_aux = y.l_aux = input.new_zeros(())
        return y


class ScatterTwin(Twin):
    def forward(self, x: Tensor, expert_p: Tensor, expert_idxs: Tensor) -> Any:  # type: ignore[override]
        return self.layer(x, expert_idxs=expert_idxs, expert_p=expert_p)


_TWINS: dict[str, type[Twin]] = {
    "st-moe": StTwin,
    "st-moe-block": StTwin,
    "tutel": TutelTwin,
    "scattermoe": ScatterTwin,
}


def attach(model: nn.Module, layers: Sequence["Layer"]) -> nn.Module:
    """Changes nothing unless every layer has its place."""
    modules = dict(model.named_modules(remove_duplicate=False))
    places = {layer: _place(layer.info.name, modules) for layer in layers}
    if lost := [layer.info.name for layer, place in places.items() if place is None]:
        raise ValueError(f"the model has no one module for {', '.join(lost)}; name the layers to attach")
    for layer, place in places.items():
        twin = _TWINS.get(layer.info.platform, Twin)(layer).train(model.training)
        if not place:
            return twin
        model.set_submodule(place, twin)
    return model


def _place(name: str, modules: Mapping[str, nn.Module]) -> str | None:
    """Either name may have wrappers that the other lacks, or start further out."""

    def bare(text: str) -> str:
        return "." + ".".join(part for part in text.replace("/", ".").split(".") if part not in _WRAPPERS)

    if name in modules:
        return name
    if name == _UNPREFIXED:  # the one outermost module that has experts
        holders = [path for path, module in modules.items() if _PARTS & dict(module.named_children()).keys()]
        return (
            holders[0]
            if holders and all(f"{path}.".startswith(f"{holders[0]}.".lstrip(".")) for path in holders)
            else None
        )
    wanted, known = bare(name), {path: bare(path) for path in modules if path}
    same = [path for path, own in known.items() if own == wanted]
    partly = [path for path, own in known.items() if own.endswith(wanted) or wanted.endswith(own)]
    return min(same, key=len) if same else partly[0] if len(partly) == 1 else None


def _refuse(**asked: bool) -> None:
    for name in (name for name, wanted in asked.items() if wanted):
        raise ValueError(f"a served layer does not take {name}")
