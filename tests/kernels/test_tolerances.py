"""The self-check lets rounding pass, whatever the weights, and little else. Torch stands in for a device."""

import itertools

import numpy as np
import pytest
import torch

from expertd_kernels import Activation, Clamp, Expert, ExpertShape, Format, Norm, Scaling, Weight
from expertd_kernels.reference import Dense, ReferenceKernels
from expertd_kernels.self_check import Bench, Recording, Sweep, WrongKernel, check_experts
from expertd_kernels.self_check.host_weights import HostMatrix
from tests.support.encodings import ENCODINGS, name_of, random_weight
from tests.support.kernels import floats

SWEEP = Sweep((1, 40))
FORMATS = [Format.FLOAT16, Format.BFLOAT16, Format.FLOAT8]


def rounded(x, format):
    if format is not Format.FLOAT8:
        return x.to(getattr(torch, format)).float()
    blocks = x.unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30) / 448
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)


class Rounding(ReferenceKernels):
    """A product's input is rounded as on a GPU. `spoil` may then change it, or the weights."""

    def __init__(self, spoil=lambda x, dense: dense(x)):
        self.spoil = spoil

    def row_format(self, table):
        return Format.FLOAT32

    def matrix(self, weight, *below):
        dense = Dense.of(weight, *below)
        return lambda x: self.spoil(rounded(x, weight.format), dense)


def stored(values, format, bias=None):
    if format is not Format.FLOAT8:
        return Weight(format.narrow(values), format, bias)
    scales = np.abs(values).max(1, keepdims=True) / 448
    codes = torch.tensor(values / scales).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    return Weight(codes, format, bias, Scaling(scales, (1, values.shape[1])), scale_format=Format.FLOAT32)


def expert(rng, format, kind, gated):
    gate, up, down = (floats(rng, 128, 128) / 11 for _ in range(3))
    if kind == "one huge neuron":
        gate[3], up[3], down[:, 3] = 5 * gate[3], 30 * up[3], 100 * down[:, 3]
    elif kind == "one huge input":
        gate[:, 5], up[:, 5] = 50 * gate[:, 5], 50 * up[:, 5]
    elif kind == "nearly dead":
        gate, up = gate / 1000, up / 1000
    return Expert(stored(gate, format) if gated else None, stored(up, format), stored(down, format))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_outliers_in_experts_stop_no_start(format):
    rng = np.random.default_rng(0)
    styles = [(True, Activation.SILU), (False, Activation.RELU2), (True, Activation.SILU, Clamp(7.0, 1.702))]
    for kind, style in itertools.product(["one huge neuron", "one huge input", "nearly dead"], styles):
        experts = {0: expert(rng, format, kind, style[0])}
        check_experts(Bench(Rounding(), SWEEP), ExpertShape(4, 128, 128, 128, *style), experts, 2)


def check_linear(kernels, weight, norm=None):
    recording = Recording(Bench(kernels, SWEEP))
    with recording.watching():
        kernels.linear(torch.zeros(1, weight.shape[1]), kernels.matrix(weight), norm)
    recording.check()


@pytest.mark.parametrize("format", FORMATS)
def test_outliers_neither_stop_a_start_nor_hide_a_lost_tile(format):
    values, gains = floats(np.random.default_rng(0), 64, 1024), torch.ones(1024)
    values[7], values[9, 100], gains[3] = 1000 * values[7], 5000, 300
    weight, norm = stored(values, format), Norm(gains, 1e-6)
    check_linear(Rounding(), weight, norm)
    with pytest.raises(WrongKernel, match=rf"linear.*\[64, 1024\] in {format}"):
        check_linear(Rounding(lambda x, dense: dense(x * (torch.arange(1024) < 896))), weight, norm)


def test_a_product_in_tf32_is_caught_unless_the_user_allows_it(monkeypatch):
    weight = stored(floats(np.random.default_rng(0), 64, 256), Format.FLOAT32)
    kernels = Rounding(lambda x, dense: dense(x.half()))  # which has as many bits
    with pytest.raises(WrongKernel, match="average error"):
        check_linear(kernels, weight)
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: "high")
    check_linear(kernels, weight)


@pytest.mark.slow
def test_a_huge_matrix_is_sampled_to_its_last_row():
    weight = stored(floats(np.random.default_rng(0), 70001, 128), Format.BFLOAT16)
    assert sum(len(rows) for rows, _ in HostMatrix([weight], sampled=True).pieces()) < 1000
    check_linear(Rounding(), weight)
    with pytest.raises(WrongKernel, match="largest error"):
        check_linear(Rounding(lambda x, dense: dense(x) * (torch.arange(70001) < 70000)), weight)


@pytest.mark.parametrize("encoding", [one for one in ENCODINGS if one.block], ids=name_of)
def test_rows_are_decoded_apart_as_they_are_together(monkeypatch, encoding):
    monkeypatch.setattr("expertd_kernels.self_check.host_weights._DECODED_AT_ONCE", 50 * 256)
    weight = random_weight(np.random.default_rng(0), 140, 256, encoding)
    np.testing.assert_array_equal(HostMatrix([weight], sampled=False).values, weight.widened())
