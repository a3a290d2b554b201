from collections.abc import Callable
from typing import Any, TypeVar

import httpx

from expertd_client import _errors, _tensors
from expertd_client._types import LayerInfo

Values = TypeVar("Values")


class Layer:
    """A served layer, as a function of a NumPy array or a torch tensor."""

    def __init__(self, info: LayerInfo, post: Callable[[_tensors.Encoded], httpx.Response]) -> None:
        self.info, self._post = info, post

    def __call__(
        self,
        x: Values,
        mask: Any = None,
        *,
        expert_idxs: Any = None,
        expert_p: Any = None,
        seed: int | None = None,
        gate_index: int | None = None,
        top_k: int | None = None,
        capacity_factor: float | None = None,
    ) -> Values:
        """The result is of the same kind, dtype and device as `x`. The last three options are Tutel's."""
        inputs = {"input": x, "mask": mask, "expert_idxs": expert_idxs, "expert_p": expert_p}
        parameters = {
            "seed": seed,
            "gate_index": gate_index,
            "top_k": top_k,
            "capacity_factor": capacity_factor,
        }

        def call() -> Any:
            response = self._post(
                _tensors.encode(inputs, {k: v for k, v in parameters.items() if v is not None})
            )
            with _errors.translated(response.url):
                return _tensors.decode(response, x)

        if _tensors.is_torch(x):
            from expertd_client._torch import without_gradient

            return without_gradient(call, self.info.name, x, expert_p)  # type: ignore[no-any-return]
        return call()  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"Layer({self.info.name!r}, {self.info.platform})"
