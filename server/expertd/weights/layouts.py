"""Reads tensors that a file arranges in another way than the kernels do."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from expertd.weights.regions import Region
from expertd_kernels import Format, Host

Span = Callable[[int], Host]  # reads so many of a region's file's bytes, from its offset on
Layout = Callable[[Region, Span, Host], None]  # the last is the tensor to fill

_AWQ_ROWS = 0, 2, 4, 6, 1, 3, 5, 7  # which of eight rows each nibble of a word is for, lowest first


def _words(span: Span, *shape: int) -> Host:
    return span(4 * shape[0] * shape[1]).view(np.uint32).reshape(shape)


def _unpacked(words: Host, bits: int) -> Host:
    """A byte for each value of each row of words, lowest first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(len(words), -1)


def _gptq(region: Region, span: Span, tensor: Host) -> None:
    """Its words are ours, in a transposed matrix."""
    words = tensor.view(np.uint32)
    words[:] = _words(span, *words.shape[::-1]).T


def _awq(region: Region, span: Span, tensor: Host) -> None:
    """A word has one column of eight rows. Eight words make a square of nibbles, which is transposed."""
    words = tensor.view(np.uint32)
    height, width = -(-len(words) // 8), words.shape[1]
    squares = _words(span, 8 * width, height).reshape(width, 8, height).transpose(1, 2, 0).copy()
    moved = np.empty(squares.size // 2, np.uint32)
    for distance, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        first, second = squares.reshape(4 // distance, 2, -1).swapaxes(0, 1)
        difference = np.right_shift(first, 4 * distance, out=moved.reshape(first.shape))
        difference ^= second
        difference &= mask
        second ^= difference
        difference <<= 4 * distance
        first ^= difference
    for nibble, row in enumerate(_AWQ_ROWS):
        words[row::8] = squares[nibble, : len(words[row::8])]


def _awq_zeros(region: Region, span: Span, tensor: Host) -> None:
    rows, groups = tensor.shape
    zeros = _unpacked(_words(span, groups, -(-rows // 8)), 4).reshape(groups, -1, 8)
    tensor[:] = zeros[..., np.argsort(_AWQ_ROWS)].reshape(groups, -1)[:, :rows].T


def _gptq_zeros(bits: int, ones: int, region: Region, span: Span, tensor: Host) -> None:
    """Version 1 subtracts `ones` from whole words, so a zero point of 0 borrows from the next."""
    rows, groups = tensor.shape
    words = _words(span, groups, -(-rows * bits // 32)) + np.uint32(ones)
    tensor[:] = _unpacked(words, bits)[:, :rows].T


def _compressed_zeros(bits: int, region: Region, span: Span, tensor: Host) -> None:
    """A word has one group of neighbouring rows, as in GPTQ, but the words are not transposed."""
    rows, groups = tensor.shape
    tensor[:] = _unpacked(_words(span, -(-rows * bits // 32), groups).T, bits)[:, :rows].T


def _signed(bits: int, region: Region, span: Span, tensor: Host) -> None:
    np.add(span(region.nbytes).reshape(tensor.shape), 1 << bits - 1, out=tensor)


def _reciprocal(region: Region, span: Span, tensor: Host) -> None:
    np.reciprocal(region.view(span(region.nbytes)), out=tensor)


def as_powers(scales: Region) -> Region:
    """Scales in E8M0, for FP8, whose kernels take plain ones. Each is the exponent of a bfloat16."""
    return replace(scales, format=Format.BFLOAT16, layout="powers")


def _powers(region: Region, span: Span, tensor: Host) -> None:
    steps = np.array(region.steps)
    stored = np.ndarray(
        region.shape, np.uint8, span(steps @ (np.array(region.shape) - 1) + 1), strides=region.steps
    )
    np.left_shift(stored, 7, out=tensor, dtype=np.uint16)


def divided_by(region: Region, divisor: float) -> Region:
    return replace(region, layout=f"divided:{float(divisor)!r}")


def _divided(region: Region, span: Span, tensor: Host) -> None:
    np.divide(region.view(span(region.nbytes)), np.float32(region.layout.partition(":")[2]), out=tensor)


# A region's layout is one of these, perhaps with a colon and an argument.
LAYOUTS: dict[str, Layout] = {
    "awq": _awq,
    "awq_zeros_4": _awq_zeros,
    "gptq": _gptq,
    "gptq_zeros_4": partial(_gptq_zeros, 4, 0x11111111),
    "gptq_zeros_8": partial(_gptq_zeros, 8, 0x01010101),
    "gptq_v2_zeros_4": partial(_gptq_zeros, 4, 0),
    "gptq_v2_zeros_8": partial(_gptq_zeros, 8, 0),
    "compressed_zeros_4": partial(_compressed_zeros, 4),
    "compressed_zeros_8": partial(_compressed_zeros, 8),
    "signed_4": partial(_signed, 4),
    "signed_8": partial(_signed, 8),
    "reciprocal": _reciprocal,
    "powers": _powers,
    "divided": _divided,
}
