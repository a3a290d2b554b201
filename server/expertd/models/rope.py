"""Rotary position embeddings."""

from typing import Any, NamedTuple

import numpy as np

from expertd.runtime.errors import ExpertdError
from expertd_kernels import Host

# Types that change with the sequence's length are left out: they would spoil cached keys.
_SCALED_TYPES = ("linear", "yarn", "llama3")


class Rope(NamedTuple):
    frequencies: Host  # float32 [rotated dimensions / 2]
    scale: float

    def at(self, positions: Host) -> tuple[Host, Host]:
        """Cosines and sines, `[T, rotated dimensions / 2]`. Angles are rounded to float32, as in training."""
        angles = np.outer(positions.astype(np.float32), self.frequencies).astype(np.float64)
        return (np.cos(angles) * self.scale).astype(np.float32), (np.sin(angles) * self.scale).astype(
            np.float32
        )


def may_be_scaled(content: dict[str, Any]) -> bool:
    """Reads a raw config.json; gpt-oss has YaRN by default. transformers scales with torch."""
    return content.get("model_type") == "gpt_oss" or any(
        repr(kind) in repr(content) for kind in _SCALED_TYPES
    )


def context_of(config: Any) -> int:
    """YaRN is often added to a config with no change to its length."""
    rope, declared = config.rope_parameters, int(config.max_position_embeddings)
    if rope.get("rope_type") != "yarn":
        return declared
    return max(
        declared, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", declared))
    )


def rope_of(config: Any, head_dim: int) -> Rope:
    kind = config.rope_parameters.get("rope_type", "default")
    if kind == "default":
        rotated = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
        exponents = np.arange(0, rotated, 2, dtype=np.float32) / np.float32(rotated)
        periods = config.rope_parameters["rope_theta"] ** exponents.astype(np.float64)
        return Rope(1 / periods.astype(np.float32), 1.0)
    if kind not in _SCALED_TYPES:
        raise ExpertdError(
            f"cannot serve RoPE type {kind}; the types are default, {', '.join(_SCALED_TYPES)}"
        )
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config.head_dim = head_dim  # some configs leave it None, which the functions do not expect
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return Rope(frequencies.numpy(), scale)
