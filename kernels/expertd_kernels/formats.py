"""The formats that a matrix may be stored in, each with one row of traits and a reference decoder."""

from collections.abc import Callable
from enum import StrEnum
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from expertd_kernels import integers

Host: TypeAlias = NDArray[Any]


class Format(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    # Those of safetensors checkpoints, whose scales are a tensor apart. A byte's low half comes first.
    FLOAT8 = "float8_e4m3fn"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    UINT4 = "uint4"  # W4A16, AWQ and GPTQ
    UINT8 = "uint8"  # W8A16
    POWER = "float8_e8m0fnu"  # MXFP4's scales
    # Our own, with their scales at the end of each row. INT4 is for experts only.
    INT8 = "int8"
    INT4 = "int4"
    # GGUF's. A row is whole blocks, each with its own scales.
    Q4_0 = "q4_0"
    Q4_1 = "q4_1"
    Q5_0 = "q5_0"
    Q5_1 = "q5_1"
    Q8_0 = "q8_0"
    Q2_K = "q2_k"
    Q3_K = "q3_k"
    Q4_K = "q4_k"
    Q5_K = "q5_k"
    Q6_K = "q6_k"
    IQ4_NL = "iq4_nl"
    IQ4_XS = "iq4_xs"
    MXFP4_GGUF = "mxfp4_gguf"
    TQ2_0 = "tq2_0"
    IQ1_S = "iq1_s"
    IQ1_M = "iq1_m"
    IQ2_XXS = "iq2_xxs"
    IQ2_XS = "iq2_xs"
    IQ2_S = "iq2_s"
    IQ3_XXS = "iq3_xxs"
    IQ3_S = "iq3_s"

    @property
    def traits(self) -> "Traits":
        return _TRAITS[self]

    @property
    def bits(self) -> int:
        """Those of the values of int8 and int4; otherwise 0."""
        return self.traits.padded_bits

    @property
    def storage(self) -> np.dtype[Any]:
        """The NumPy type that holds these bits."""
        return np.dtype(self.traits.storage)

    @property
    def packing(self) -> int:
        """The values in one stored item, where a block is one item."""
        return self.traits.values if self.traits.items == 1 else 1

    def row_items(self, columns: int) -> int:
        """The stored items of a row, which is whole blocks."""
        if self.bits:
            return integers.row_bytes(self.bits, columns)
        return columns // self.traits.values * self.traits.items

    def columns_in(self, items: int) -> int:
        """The inverse, but for int8 and int4, whose rows are padded."""
        return items // self.traits.items * self.traits.values

    def widen(self, values: Host) -> Host:
        """A float32 copy of stored rows, before any scales that lie apart."""
        return np.asarray(self.traits.decode(values))

    def narrow(self, values: Host) -> Host:
        """float32 values in this plain format, rounded to the nearest."""
        if self is not Format.BFLOAT16:
            return values.astype(self.storage)
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _cast(values: Host) -> Host:
    return values.astype(np.float32)


class Traits(NamedTuple):
    decode: Callable[[Host], Host] = _cast
    values: int = 1  # in a block
    items: int = 1  # that a block is stored in
    storage: str = "uint8"  # an item's type
    scales: tuple[Format, ...] = ()  # what they may be stored in, if they lie apart
    zero: int = 0  # the stored value that stands for zero, unless the matrix has zero points
    padded_bits: int = 0  # see `integers.py`
    gguf: str = ""  # its name in the `gguf` package
    codebook: Callable[[], Host] | None = None  # int8 `[entries, values]`. Looking values up in it is slow.


def _from_bfloat16(values: Host) -> Host:
    return (values.astype(np.uint32) << 16).view(np.float32)


def _from_float8(values: Host) -> Host:
    """Its bits are a float16's, but for the exponent's bias."""
    bits = values.astype(np.uint16)
    return (bits << 8 & 0x8000 | bits << 7 & 0x3F80).view(np.float16).astype(np.float32) * 256


def _from_exponents(values: Host) -> Host:
    return np.asarray(np.ldexp(np.float32(1), values.astype(np.int32) - 127))


def _from_nibbles(levels: Host, values: Host) -> Host:
    return np.asarray(levels[np.stack([values & 15, values >> 4], -1).reshape(*values.shape[:-1], -1)])


def _gguf(name: str, values: int, nbytes: int, *, codebook: bool = False) -> Traits:
    """The `gguf` package has the reference decoder and the codebook. Few processes need to import it."""

    def decode(rows: Host) -> Host:
        import gguf

        return gguf.dequantize(np.ascontiguousarray(rows), gguf.GGMLQuantizationType[name])

    def entries() -> Host:
        import gguf

        quant = getattr(gguf.quants, name)
        quant.init_grid()
        return np.ascontiguousarray(quant.grid.reshape(quant.grid_shape), np.int8)

    return Traits(decode, values, nbytes, gguf=name, codebook=cache(entries) if codebook else None)


PLAIN = Format.FLOAT32, Format.FLOAT16, Format.BFLOAT16
_from_float4 = partial(_from_nibbles, np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype("f4"))
_TRAITS = {
    Format.FLOAT32: Traits(storage="float32"),
    Format.FLOAT16: Traits(storage="float16"),
    Format.BFLOAT16: Traits(_from_bfloat16, storage="uint16"),
    Format.FLOAT8: Traits(_from_float8, scales=PLAIN),
    Format.MXFP4: Traits(_from_float4, 2, scales=(Format.POWER,)),
    Format.NVFP4: Traits(_from_float4, 2, scales=(Format.FLOAT8,)),
    Format.UINT4: Traits(partial(_from_nibbles, np.arange(16, dtype="f4")), 2, scales=PLAIN, zero=8),
    Format.UINT8: Traits(scales=PLAIN, zero=128),
    Format.POWER: Traits(_from_exponents),
    Format.INT8: Traits(padded_bits=8),
    Format.INT4: Traits(padded_bits=4),
    Format.Q4_0: _gguf("Q4_0", 32, 18),
    Format.Q4_1: _gguf("Q4_1", 32, 20),
    Format.Q5_0: _gguf("Q5_0", 32, 22),
    Format.Q5_1: _gguf("Q5_1", 32, 24),
    Format.Q8_0: _gguf("Q8_0", 32, 34),
    Format.Q2_K: _gguf("Q2_K", 256, 84),
    Format.Q3_K: _gguf("Q3_K", 256, 110),
    Format.Q4_K: _gguf("Q4_K", 256, 144),
    Format.Q5_K: _gguf("Q5_K", 256, 176),
    Format.Q6_K: _gguf("Q6_K", 256, 210),
    Format.IQ4_NL: _gguf("IQ4_NL", 32, 18),
    Format.IQ4_XS: _gguf("IQ4_XS", 256, 136),
    Format.MXFP4_GGUF: _gguf("MXFP4", 32, 17),
    Format.TQ2_0: _gguf("TQ2_0", 256, 66),
    Format.IQ1_S: _gguf("IQ1_S", 256, 50, codebook=True),
    Format.IQ1_M: _gguf("IQ1_M", 256, 56, codebook=True),
    Format.IQ2_XXS: _gguf("IQ2_XXS", 256, 66, codebook=True),
    Format.IQ2_XS: _gguf("IQ2_XS", 256, 74, codebook=True),
    Format.IQ2_S: _gguf("IQ2_S", 256, 82, codebook=True),
    Format.IQ3_XXS: _gguf("IQ3_XXS", 256, 98, codebook=True),
    Format.IQ3_S: _gguf("IQ3_S", 256, 110, codebook=True),
}
