"""Each format's decoder. They use only shifts and loads, so that no chip needs a narrow type.

A decoder takes byte pointers `row[N, 1, 1]` to N stored rows, a multiple `k` of `DEPTH`, the format's
codebook and the matrix's `MatrixType`. It gives the float32 values of the `DEPTH` columns from `k` on, in
order, as `[N, ...]`. Past the end of a row it gives any values that are finite where the row's are, and
reads nothing outside the row. Scales that lie apart are not its concern.

Only a matrix's start is aligned. Triton works out the alignment of the rest from the offsets.
"""

from typing import Any, NamedTuple

from expertd_kernels.formats import Format
from expertd_kernels.triton.decoders import blocks, codebooks, integers, items
from expertd_kernels.triton.decoders.fields import DEPTH

__all__ = ["DECODERS", "DEPTH", "TileDecoder"]


class TileDecoder(NamedTuple):
    tile: Any
    widen: Any = None  # turns one stored value into float32, in a format that has no blocks


DECODERS = {
    Format.FLOAT32: TileDecoder(items.whole, items.cast),
    Format.FLOAT16: TileDecoder(items.whole, items.cast),
    Format.BFLOAT16: TileDecoder(items.whole, items.cast),
    Format.FLOAT8: TileDecoder(items.whole, items.float8),
    Format.MXFP4: TileDecoder(items.paired, items.float4),
    Format.NVFP4: TileDecoder(items.paired, items.float4),
    Format.UINT4: TileDecoder(items.paired, items.cast),
    Format.UINT8: TileDecoder(items.whole, items.cast),
    Format.POWER: TileDecoder(items.whole, items.power),
    Format.INT8: TileDecoder(integers.int8),
    Format.INT4: TileDecoder(integers.int4),
    Format.Q4_0: TileDecoder(blocks.q4_0),
    Format.Q4_1: TileDecoder(blocks.q4_1),
    Format.Q5_0: TileDecoder(blocks.q5_0),
    Format.Q5_1: TileDecoder(blocks.q5_1),
    Format.Q8_0: TileDecoder(blocks.q8_0),
    Format.Q2_K: TileDecoder(blocks.q2_k),
    Format.Q3_K: TileDecoder(blocks.q3_k),
    Format.Q4_K: TileDecoder(blocks.q4_k),
    Format.Q5_K: TileDecoder(blocks.q5_k),
    Format.Q6_K: TileDecoder(blocks.q6_k),
    Format.IQ4_NL: TileDecoder(blocks.iq4_nl),
    Format.IQ4_XS: TileDecoder(blocks.iq4_xs),
    Format.MXFP4_GGUF: TileDecoder(blocks.mxfp4),
    Format.TQ2_0: TileDecoder(blocks.tq2_0),
    Format.IQ1_S: TileDecoder(codebooks.iq1_s),
    Format.IQ1_M: TileDecoder(codebooks.iq1_m),
    Format.IQ2_XXS: TileDecoder(codebooks.iq2_xxs),
    Format.IQ2_XS: TileDecoder(codebooks.iq2_xs),
    Format.IQ2_S: TileDecoder(codebooks.iq2_s),
    Format.IQ3_XXS: TileDecoder(codebooks.iq3_xxs),
    Format.IQ3_S: TileDecoder(codebooks.iq3_s),
}
