"""Stands in for the weight of a linear module or an embedding, so that it need not be float32."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from expertd_kernels import Kernels, Matrix


class VirtualWeight(ABC):
    """To transformers' code it is a float32 tensor. Any use but a product or a lookup decodes it all."""

    dtype = torch.float32

    def __init__(self, shape: torch.Size, device: str) -> None:
        self.shape, self.device = shape, torch.device(device)

    @abstractmethod
    def multiply(self, x: Tensor) -> Tensor:
        """`x[T, in]` gives `[T, out]`."""

    @abstractmethod
    def rows(self, ids: Tensor) -> Tensor:
        """`ids[T]` gives `[T, in]`."""

    def decoded(self) -> Tensor:
        return self.rows(torch.arange(self.shape[0], device=self.device))

    def replace(self, model: Any, name: str) -> None:
        """Takes the place of the model's parameter of that name."""
        module = model.get_submodule(name.removesuffix(".weight"))
        del module.weight
        module.weight = self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.decoded(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.decoded()[index]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def decoded(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(decoded, value))
            return value.decoded() if isinstance(value, VirtualWeight) else value

        kwargs = kwargs or {}
        match args:
            case [Tensor() as x, VirtualWeight() as weight, *rest] if function is functional.linear:
                y = weight.multiply(x.reshape(-1, x.shape[-1]).float()).view(*x.shape[:-1], weight.shape[0])
                bias = rest[0] if rest else kwargs.get("bias")
                return y if bias is None else y + bias
            case [Tensor() as ids, VirtualWeight() as weight] if function is functional.embedding:
                return weight.rows(ids.reshape(-1)).view(*ids.shape, weight.shape[1])
        return function(*decoded(args), **{name: decoded(value) for name, value in kwargs.items()})


class StoredWeight(VirtualWeight):
    """The kernels compute with it in its stored format."""

    def __init__(self, matrix: Matrix, shape: torch.Size, kernels: Kernels) -> None:
        super().__init__(shape, kernels.device)
        self._matrix, self._kernels = matrix, kernels

    def multiply(self, x: Tensor) -> Tensor:
        return torch.as_tensor(
            self._kernels.linear(self._kernels.concatenate([x.contiguous()]), self._matrix)
        )

    def rows(self, ids: Tensor) -> Tensor:
        tokens = self._kernels.concatenate([ids.int().contiguous()])
        return torch.as_tensor(self._kernels.embed(self._matrix, tokens, 1.0))


class ZeroWeight(VirtualWeight):
    """It takes no memory."""

    def multiply(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.shape[0])

    def rows(self, ids: Tensor) -> Tensor:
        return torch.zeros(len(ids), self.shape[1], device=self.device)
