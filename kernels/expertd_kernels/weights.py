"""Weights, in the format that the checkpoint stores."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Host: TypeAlias = NDArray[Any]


class Format(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"

    @property
    def storage(self) -> np.dtype[Any]:
        """The NumPy type that holds these bits. NumPy has no bfloat16."""
        return np.dtype("uint16" if self is Format.BFLOAT16 else self.value)

    def widen(self, values: Host) -> Host:
        """A float32 copy of stored values."""
        if self is Format.BFLOAT16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)


class InFile(NamedTuple):
    """An expert's matrix that is read from an open file each time it is used."""

    fd: int
    offset: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Weight:
    """A projection: `values[out, in]` of type `format.storage`, and a float32 `bias[out]`.

    `values` may also be `InFile` for kernels with `host_weights`, and either may be a device tensor
    for the others.
    """

    values: Any
    format: Format
    bias: Host | None = None

    @classmethod
    def of(cls, values: Any, bias: Any = None) -> Self:
        """From torch tensors with any strides."""
        import torch

        format = Format(str(values.dtype).removeprefix("torch."))
        stored = values.detach().cpu().contiguous().view(getattr(torch, format.storage.name))
        return cls(stored.numpy(), format, None if bias is None else bias.detach().cpu().float().numpy())
