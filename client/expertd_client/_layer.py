"""Served layers, as functions."""

from collections.abc import Awaitable, Callable
from typing import Any, TypedDict, TypeVar, Unpack, cast

from expertd_client import _calls, _tensors
from expertd_client._calls import ApiCall
from expertd_client._types import LayerInfo

Values = TypeVar("Values")


class LayerOptions(TypedDict, total=False):
    """Per-call options. The first two are for ScatterMoE, and the last three for Tutel."""

    expert_idxs: Any
    expert_p: Any
    seed: int | None
    gate_index: int | None
    top_k: int | None
    capacity_factor: float | None


class Layer:
    """A served layer, as a function of a NumPy array or a torch tensor."""

    def __init__(self, info: LayerInfo, run: Callable[[ApiCall[Any]], Any]) -> None:
        self.info, self._run = info, run

    def __call__(self, x: Values, mask: Any = None, **options: Unpack[LayerOptions]) -> Values:
        """The result is of the same kind, dtype and device as `x`."""
        y = self._run(_calls.infer(self.info.name, x, mask, **options))
        return _inference_only(y, self.info, x, options)

    def __repr__(self) -> str:
        return f"Layer({self.info.name!r}, {self.info.platform})"


class AsyncLayer:
    """A `Layer` whose result is awaited."""

    def __init__(self, info: LayerInfo, run: Callable[[ApiCall[Any]], Awaitable[Any]]) -> None:
        self.info, self._run = info, run

    async def __call__(self, x: Values, mask: Any = None, **options: Unpack[LayerOptions]) -> Values:
        y = await self._run(_calls.infer(self.info.name, x, mask, **options))
        return _inference_only(y, self.info, x, options)

    def __repr__(self) -> str:
        return f"AsyncLayer({self.info.name!r}, {self.info.platform})"


def _inference_only(y: Any, info: LayerInfo, x: Values, options: LayerOptions) -> Values:
    if _tensors.is_torch(x):
        from expertd_client._torch import without_gradient

        return cast(Values, without_gradient(y, info.name, x, options.get("expert_p")))
    return cast(Values, y)
