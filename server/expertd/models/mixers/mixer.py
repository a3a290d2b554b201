"""What all mixers share."""

from abc import abstractmethod
from typing import Any

from expertd.models.moe import Experts
from expertd.models.state import StateSizes, StepInputs
from expertd.models.sublayers.body import SublayerBody, SublayerLoader
from expertd_kernels import Array, Format, KVShape


class Mixer(SublayerBody):
    def __init__(self, load: SublayerLoader) -> None:
        self._kernels, self._norm = load.kernels, load.optional_norm("norm")
        self._out, self._residual_scale = load.matrix("out"), load.residual_scale

    @abstractmethod
    def mix(self, x: Array, state: Any, step: StepInputs) -> Array:
        """The heads' outputs `[T, heads * size]`, before their projection."""

    def __call__(self, x: Array, out: Array, state: Any, step: StepInputs, experts: Experts) -> None:
        self._kernels.linear_add(out, self.mix(x, state, step), self._out, self._residual_scale)


def paged_sizes(kv: KVShape, format: Format) -> StateSizes:
    """The CPU pads a head to whole vectors."""
    values = (1 if kv.latent_dim else 2) * kv.kv_heads * (kv.head_dim + -kv.head_dim % 16)
    size = values * format.storage.itemsize
    return StateSizes(windowed=size, window=kv.window) if kv.window else StateSizes(full=size)
