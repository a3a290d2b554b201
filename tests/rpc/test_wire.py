"""What a router tells a worker about the experts."""

import pytest

from expertd.rpc import wire
from expertd.weights.experts import ExpertLayer, ExpertRegions
from expertd.weights.regions import Region, StoredMatrix
from expertd_kernels import WHOLE, Activation, Clamp, Format


def matrix(format, block=None, scales=Format.FLOAT32, layout="", **parts):
    values = Region(1, 4096, (256, format.row_items(256)), format, layout=layout)
    return StoredMatrix(values, None, block and Region(0, 64, (2, 2), scales, (1, 2), block), **parts)


def layer(up, down=None):
    return ExpertLayer(Activation.SILU, (ExpertRegions(up, up, down or up),) * 2, Clamp(7.0, 1.5))


BF16 = matrix(Format.BFLOAT16)
FP8 = matrix(Format.FLOAT8, (128, 128))
AWQ = matrix(
    Format.UINT4, (1, 128), layout="awq", zeros=Region(0, 8, (2, 2), Format.UINT8, layout="awq_zeros_4")
)
NVFP4 = matrix(Format.NVFP4, (1, 16), Format.FLOAT8, global_scale=Region(0, 16, (1,), Format.FLOAT32))


@pytest.mark.parametrize(
    ("layers", "protocol"),
    [
        ([layer(BF16)], 2),
        ([layer(FP8)] * 2, 2),
        ([layer(matrix(Format.MXFP4, (1, 32), Format.POWER))], 2),
        ([layer(BF16), layer(FP8)], 2),
        ([layer(matrix(Format.FLOAT8, (128, 128), Format.BFLOAT16))], 2),
        ([layer(BF16, FP8)], 3),
        ([layer(matrix(Format.FLOAT8, (1, WHOLE)))], 3),
        ([layer(matrix(Format.Q4_K))], 3),
        ([layer(AWQ, NVFP4)], 3),
    ],
)
def test_layers_cross_whole_in_the_oldest_protocol_that_has_them(layers, protocol):
    assert wire.decode_layers(wire.encode_layers(layers)) == layers
    assert wire.protocol_for(layers) == protocol
