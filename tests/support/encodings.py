"""Random weights in every quantised format. Any bytes are a valid block, once its scales are sane."""

import numpy as np

from expertd_kernels import WHOLE, Encoding, Format, Scaling, Weight

# Where a block's float16 scales start, and about how large its values are at a scale of one.
_SCALES = {
    Format.Q4_0: ([0], 5),
    Format.Q4_1: ([0, 2], 9),
    Format.Q5_0: ([0], 9),
    Format.Q5_1: ([0, 2], 18),
    Format.Q8_0: ([0], 74),
    Format.Q2_K: ([80, 82], 15),
    Format.Q3_K: ([108], 43),
    Format.Q4_K: ([0, 2], 300),
    Format.Q5_K: ([0, 2], 650),
    Format.Q6_K: ([208], 1400),
    Format.IQ4_NL: ([0], 70),
    Format.IQ4_XS: ([0], 1300),
    Format.TQ2_0: ([64], 1.2),
    Format.IQ1_S: ([0], 8),
    Format.IQ2_XXS: ([0], 55),
    Format.IQ2_XS: ([0], 55),
    Format.IQ2_S: ([0], 55),
    Format.IQ3_XXS: ([0], 150),
    Format.IQ3_S: ([0], 140),
}


def random_blocks(rng, rows, columns, format, size=0.1):
    """Bytes `[rows, row bytes]`, whose values are about `size` large."""
    blocks = rng.integers(0, 256, (rows * columns // format.traits.values, format.traits.items), np.uint8)
    if format is Format.MXFP4_GGUF:
        blocks[:, 0] = round(127 + np.log2(size / 3)) + rng.integers(-1, 2, len(blocks))
    elif format is Format.IQ1_M:  # the top halves of its last four odd bytes make up its scale
        scales = rng.normal(0, size / 8, (len(blocks), 1)).astype(np.float16).view(np.uint16)
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (scales >> np.arange(0, 16, 4) & 15) << 4
    else:
        offsets, spread = _SCALES[format]
        for offset in offsets:
            scales = rng.normal(0, size / spread, (len(blocks), 1)).astype(np.float16)
            blocks[:, offset : offset + 2] = scales.view(np.uint8)
    return blocks.reshape(rows, -1)


GGUF = [format for format in Format if format.traits.gguf]
ENCODINGS = [
    *map(Encoding, GGUF),
    Encoding(Format.MXFP4, (1, 32), Format.POWER),
    Encoding(Format.NVFP4, (1, 16), Format.FLOAT8),
    Encoding(Format.UINT4, (1, 32), Format.BFLOAT16),
    Encoding(Format.UINT4, (1, 128), Format.FLOAT16, zeros=True),
    Encoding(Format.UINT4, (1, 64), Format.FLOAT32, zeros=True),
    Encoding(Format.UINT8, (1, WHOLE), Format.FLOAT32),
    Encoding(Format.UINT8, (1, 64), Format.BFLOAT16, zeros=True),
    Encoding(Format.FLOAT8, (128, 128), Format.FLOAT32),
    Encoding(Format.FLOAT8, (8, 16), Format.FLOAT16),
    Encoding(Format.FLOAT8, (1, WHOLE), Format.BFLOAT16),
    Encoding(Format.FLOAT8, (WHOLE, WHOLE), Format.FLOAT32),
]


def name_of(encoding):
    sides = ["all" if side == WHOLE else str(side) for side in encoding.block or ()]
    return "-".join([encoding.format, *sides, *["zeros"] * encoding.zeros])


def random_weight(rng, rows, columns, encoding, bias=False):
    """Its products with a row of unit normals are about one."""
    format, size = encoding.format, columns**-0.5
    biases = rng.normal(0, 0.1, rows).astype(np.float32) if bias else None
    if not encoding.block:
        return Weight(random_blocks(rng, rows, columns, format, size), format, biases)
    values = rng.integers(0, 256, (rows, format.row_items(columns)), np.uint8)
    if format is Format.FLOAT8:
        values[values & 0x7F == 0x7F] = 0  # not a number
    grid = -(-rows // encoding.block[0]), -(-columns // encoding.block[1])
    scale, overall = size / format.widen(np.arange(256, dtype=np.uint8)).std(), None
    if encoding.scales is Format.POWER:
        scales = (round(127 + np.log2(scale)) + rng.integers(-1, 2, grid)).astype(np.uint8)
    elif encoding.scales is Format.FLOAT8:
        scales, overall = rng.integers(0, 0x7F, grid, np.uint8), np.float32([scale / 100])
    else:
        scales = encoding.scales.narrow(np.float32(scale * rng.uniform(0.5, 1.5, grid)))
    zeros = rng.integers(0, 2 * format.traits.zero, grid, np.uint8) if encoding.zeros else None
    return Weight(values, format, biases, Scaling(scales, encoding.block), 0, encoding.scales, zeros, overall)
