"""The only use of transformers' underscored API. A test fails when that changes."""

from typing import Any

from torch import Tensor


def is_experts_module(module: Any) -> bool:
    """Whether `use_experts_implementation` has decorated its class."""
    return all(hasattr(module, mark) for mark in ("_apply_gate", "has_gate", "is_transposed"))


def apply_gate(module: Any, gate_up: Tensor) -> Tensor:
    gated: Tensor = module._apply_gate(gate_up)
    return gated


def apply_post_expert_norm(module: Any, y: Tensor, ids: Tensor) -> Tensor:
    normed: Tensor = module._apply_post_expert_norm(y, ids)
    return normed


def set_experts_implementation(module: Any, name: str) -> None:
    module.config._experts_implementation = name


def can_build(auto_class: Any, config: Any) -> bool:
    return type(config) in auto_class._model_mapping


def finalize_loading(model: Any, settings: Any, report: Any) -> list[str]:
    """Ties weights and fills buffers, as `from_pretrained` does. Returns the tensors still missing."""
    return sorted(model._finalize_model_loading(model, settings, report).missing_keys)
