"""Every crossing between the host and the device: launches, copies and waits."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from expertd_kernels.weights import Format, Host

INTERPRETED = bool(triton.knobs.runtime.interpret)
_EMULATE_BFLOAT16 = tl.constexpr(INTERPRETED)  # the interpreter truncates it, and multiplies it wrongly
DTYPES = {Format.FLOAT32: torch.float32, Format.FLOAT16: torch.float16, Format.BFLOAT16: torch.bfloat16}
DTYPES |= {format: torch.uint8 for format in Format if format not in DTYPES}
_capturing = ContextVar("capturing", default=False)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    if first.is_cuda and torch.cuda.current_device() != first.device.index:
        torch.cuda.set_device(first.device)  # Triton uses the thread's device, which starts as 0
    if all(grid):
        kernel[grid](first, *arguments, **constants)


@contextlib.contextmanager
def without_host() -> Iterator[None]:
    """For a capture. A graph would repeat an upload from memory that has been freed, and cannot wait."""
    token = _capturing.set(True)
    try:
        yield
    finally:
        _capturing.reset(token)


def _require_host(what: str) -> None:
    if _capturing.get():
        raise RuntimeError(f"{what} cannot be captured in a graph")


def to_device(values: Host, device: torch.device) -> Tensor:
    """Does not wait, and `values` may change as soon as it returns."""
    _require_host("an upload")
    staged = torch.empty(
        values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=device.type == "cuda"
    )
    if type(staged) is Tensor:  # a fake one has no memory
        np.copyto(staged.numpy(), values)
    return staged.to(device, non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> list[Host]:
    """The only place where the host waits for the device, once for all the tensors."""
    _require_host("a download")
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    if tensors[0].is_cuda:
        torch.cuda.current_stream(tensors[0].device).synchronize()
    return [copy.numpy() for copy in copies]


def peek(tensor: Tensor) -> Host:
    """Its values of this moment. It does not wait for queued work, which may be waiting for another GPU."""
    if not tensor.is_cuda:
        return tensor.numpy().copy()
    torch.cuda.set_device(tensor.device)
    with torch.cuda.stream(_side_stream(tensor.device)):
        return tensor.cpu().numpy()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def packed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Row-major and aligned to 16 bytes. Triton would compile a kernel anew for another alignment."""
    values = values.to(dtype).contiguous()
    return values.clone() if values.storage_offset() * dtype.itemsize % 16 else values


def shared_memory(device: torch.device) -> int:
    """The bytes that one block of threads may have."""
    if device.type != "cuda":
        return 0
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To the nearest, with ties to even."""
    if _EMULATE_BFLOAT16 and DTYPE.is_bf16() and not values.dtype.is_bf16():
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b` in float32. float32 inputs keep all their bits."""
    if _EMULATE_BFLOAT16:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
