"""The kinds of layer, and their weights in one form."""

from dataclasses import dataclass, field
from enum import StrEnum

from expertd_kernels import Host


class Kind(StrEnum):
    SOFT = "soft-moe"
    DYNAMIC_SOFT = "soft-moe-dynamic"
    VMOE = "v-moe"
    ST = "st-moe"
    ST_BLOCK = "st-moe-block"
    TUTEL = "tutel"
    SCATTER = "scattermoe"
    BLOCK = "transformers"  # of a language model


@dataclass(frozen=True)
class Found:
    """A layer in a checkpoint. Its experts compute `down(activation(gate x) * up x)`, or have no `gate`."""

    kind: Kind
    experts: dict[str, Host]  # `gate` and `up` [E, H, D], `down` [E, O, H], and a `_bias` for any of them
    router: dict[str, Host]  # all else, by the names that its gate knows
    inferred: dict[str, int | str] = field(default_factory=dict)  # settings that the files tell
