"""The check of the kernels at start. Interpreted, or on the GPU that the tests are given."""

import inspect
import re

import numpy as np
import pytest
import torch
from triton.runtime.errors import OutOfResources

from expertd.hardware.kernel_check import bench_for
from expertd.models.gguf.source import GgufSource
from expertd.models.native import NativeSource
from expertd.planner.plan import WorkerLimits
from expertd.router import self_check
from expertd.runtime.errors import ExpertdError
from expertd.weights.experts import slot_bytes
from expertd.worker import worker
from expertd.worker.expert_check import check_layers
from expertd.worker.fetching.supply import ExpertSupply
from expertd_kernels import Activation, Encoding, Expert, ExpertShape, Format, Share
from expertd_kernels.on_device import DeviceKernels, PairMask
from expertd_kernels.reference import ReferenceKernels
from expertd_kernels.self_check import Bench, Recording, Sweep, WrongKernel, check_experts
from expertd_kernels.triton import device
from expertd_kernels.triton.experts import Table
from tests.support import ggufs, models, quantised
from tests.support.encodings import random_weight
from tests.support.kernels import table_of, triton_kernels, weight

SWEEP = Sweep((2,), least_rows=1) if device.INTERPRETED else Sweep()
# These allocate, copy or describe.
COMPUTE_NOTHING = {"zeros", "upload", "download", "concatenate", "state", "kv_cache", "frame"}
COMPUTE_NOTHING |= {"matrix", "expert_table", "row_format", "new_graph"}
LAYOUTS = ["modelopt-mixed", "compressed-fp8-stacked"]
GGUF_MIX = {"token_embd": Format.Q6_K, "attn_q": Format.Q4_K, "_exps": Format.Q4_K}


def start(source, bench):
    loaded = self_check.load_checked(source, bench)
    check_layers(bench, source.checkpoint, source.experts(), None, ExpertSupply())
    return loaded


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    made = {}

    def source(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            if name in LAYOUTS:
                made[name] = NativeSource(quantised.save_layout(name, folder)[0])
            elif name == "gguf":
                ggufs.write(folder / "mixed.gguf", *ggufs.granite(GGUF_MIX))
                made[name] = GgufSource(folder / "mixed.gguf")
            else:
                made[name] = NativeSource(models.save(models.build(name).bfloat16(), folder))
        return made[name]

    return source


@pytest.fixture(scope="module")
def bench():
    """Families share it, so a kind of call that several make is interpreted once."""
    return Bench(triton_kernels(), SWEEP)


@pytest.fixture
def quick_steps(monkeypatch):
    """The steps only show which calls there are, so their kernels need not be interpreted."""
    run_steps = self_check.run_steps

    def without_launches(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(device, "launch", lambda *_, **__: None)
            patch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # so that ids are valid
            run_steps(*arguments)

    if device.INTERPRETED:
        monkeypatch.setattr(self_check, "run_steps", without_launches)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*models.FAMILIES, *LAYOUTS, "gguf"])
def test_right_kernels_pass_and_are_left_as_they_were(sources, bench, quick_steps, name):
    before = dict(vars(bench.kernels))
    assert start(sources(name), bench).language
    assert vars(bench.kernels) == before


@pytest.mark.slow
def test_every_kernel_that_computes_is_checked(sources, bench, quick_steps):
    for family in ("qwen4_exp", "deepseek_v3"):
        start(sources(family), bench)
    methods = {name for name, _ in inspect.getmembers(DeviceKernels, inspect.isfunction) if name[0] != "_"}
    assert {name for name, _ in bench.passed} == methods - COMPUTE_NOTHING


def result(change):
    return lambda kernel, *arguments, **keywords: change(kernel(*arguments, **keywords))


def argument(name, change):
    def faulty(kernel, **arguments):
        return kernel(**arguments | {name: change(arguments[name])})

    return faulty


def with_last(values, replacement):
    values = values.clone()
    values[..., -1] = replacement
    return values


def illegal_address(_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def forget_targets(slots):
    return slots._replace(sources=torch.full_like(slots.sources, -1))


def long_contexts_only(kernel, **arguments):
    is_split = arguments["batch"].blocks.shape[1] > 32 and len(arguments["qkv"]) == 1
    return kernel(**arguments) * (0.9 if is_split else 1)


# A kernel, a family that uses it, a fault, and what the message says of it.
FAULTS = [
    ("embed", "qwen4_exp", argument("tokens", lambda tokens: tokens // 2), "in bfloat16.*largest error"),
    ("linear", "qwen4_exp", argument("x", lambda x: with_last(x, 0)), r"\[240, 20\] in bfloat16"),
    ("linear", "deepseek_v3", argument("norm", lambda _: None), "norm=.*error is"),
    ("linear_add", "qwen4_exp", argument("hidden", torch.zeros_like), "error is"),
    ("linear_heads", "deepseek_v3", result(lambda y: with_last(y, torch.nan)), "not finite"),
    ("normalize", "qwen4_exp", result(lambda y: y.bfloat16().float()), "rounding explains"),
    ("activate", "qwen4_exp", result(lambda y: y[:, 1:]), "values in place of"),
    ("add", "qwen4_exp", result(illegal_address), "illegal memory access"),
    ("attend", "deepseek_v3", long_contexts_only, "float16.*batch of 1,"),
    ("attend", "qwen3_moe", argument("norms", lambda norms: norms._replace(keys=None)), "norms=.*error is"),
    ("select", "qwen4_exp", argument("count", lambda count: count - 1), "choices of a group differ"),
    ("convolve", "qwen4_exp", argument("slots", forget_targets), "batch of 3"),
    ("scan", "qwen4_exp", argument("slots", forget_targets), "batch of 3"),
    (
        "gate",
        "deepseek_v3",
        argument("scoring", lambda how: how._replace(bias=None)),
        "chosen experts differ",
    ),
    ("gate", "deepseek_v3", argument("scoring", lambda how: how._replace(scale=1.69)), "error is"),
    ("dense_expert", "deepseek_v3", result(lambda y: y * 1.1), "error is"),
    ("split", "deepseek_v3", argument("x", lambda x: x.flip(0)), "values differ"),
    ("deal", "deepseek_v3", argument("weights", lambda weights: weights.flip(0)), "values differ"),
    ("combine", "deepseek_v3", argument("slots", lambda slots: slots.clamp(min=0)), "error is"),
    ("pack", "deepseek_v3", argument("ids", lambda ids: ids + 1), "float32 frame"),
    ("sum_experts", "deepseek_v3", argument("scale", lambda _: 1.0), "error is"),
    ("draw", "deepseek_v3", argument("settings", lambda settings: settings * 0), r"301.*tokens differ"),
    ("sample", "deepseek_v3", argument("logits", lambda logits: logits.roll(1, 1)), "tokens differ"),
    ("score", "deepseek_v3", argument("logits", lambda logits: logits * 1.01), "error is"),
    ("experts", "gguf", result(lambda y: y.roll(1, 0)), "q4_k.*zeros differ"),
    ("experts", "compressed-fp8-stacked", result(lambda y: y * 2), "float8_e4m3fn.*error is"),
    ("owned_experts", "deepseek_v3", argument("mask", lambda m: m._replace(rows=m.rows + 1)), "masked pairs"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family", "fault", "said"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_wrong_kernel_stops_the_start_and_is_named(sources, bench, quick_steps, name, family, fault, said):
    start(sources(family), bench)
    faulty = Bench(bench.kernels, SWEEP)
    faulty.passed = {kind for kind in bench.passed if kind[0] != name}
    actual = faulty.actual

    def planted(arguments):
        right = getattr(bench.kernels, name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(bench.kernels), name, lambda **keywords: fault(right, **keywords))
            return actual(arguments)

    faulty.actual = planted
    with pytest.raises(ExpertdError, match=rf"^the kernel {name}\(.*--kernels cpu") as raised:
        start(sources(family), faulty)
    assert re.search(said, str(raised.value))


@pytest.mark.slow
@pytest.mark.parametrize("experts", [1, 16])
def test_a_worker_is_checked_within_its_memory_and_counts_nothing(sources, monkeypatch, experts):
    source, bench, put = sources("granitemoe"), Bench(triton_kernels(), SWEEP), []
    monkeypatch.setattr(worker, "bench_for", lambda _: bench)
    monkeypatch.setattr(worker.threading.Thread, "start", lambda _: None)
    monkeypatch.setattr(Table, "put", lambda *given, real=Table.put: (put.append(given[1]), real(*given)))
    limits = WorkerLimits(experts * slot_bytes(source.experts()))
    stats = worker.Worker.start(source.checkpoint, source.experts(), bench.kernels, limits).stats()
    assert {name for name, _ in bench.passed} == {"experts", "owned_experts"}
    assert put == [0, 7][-experts:]
    assert (stats.rows, stats.hits, stats.misses, stats.resident_experts, stats.loaded_bytes) == (0,) * 5


@pytest.mark.slow
@pytest.mark.skipif(not device.INTERPRETED, reason="it replaces the launches")
@pytest.mark.parametrize("plain", [True, False])
def test_the_sweep_reaches_every_tile(monkeypatch, plain):
    """A tile shows in a launch's options, and in those arguments that its kernel is compiled for."""
    kernels, variants, rng = triton_kernels(), set(), np.random.default_rng(0)

    def note(kernel, grid, *arguments, **options):
        named = zip(inspect.signature(kernel.fn).parameters.values(), arguments, strict=False)
        constants = [str(value) for parameter, value in named if "constexpr" in str(parameter.annotation)]
        variants.add((kernel.fn.__name__, *constants, *map(str, options.items())))

    monkeypatch.setattr(device, "launch", note)
    monkeypatch.setattr(Bench, "refuse", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    one = (
        weight(rng, 256, 256, torch.bfloat16)
        if plain
        else random_weight(rng, 256, 256, Encoding(Format.Q4_K))
    )
    shape, expert = ExpertShape(16, 256, 256, 256, True, Activation.SILU), Expert(one, one, one)
    recording = Recording(bench := Bench(kernels))
    with recording.watching():
        kernels.linear(torch.zeros(3, 256), matrix := kernels.matrix(one))
    recording.check()
    check_experts(bench, shape, {0: expert, 15: expert}, 8)
    checked, table = set(variants), table_of(kernels, shape, [expert] * 16)
    for rows in range(1, 513):
        x, ids = torch.zeros(rows, 256), torch.zeros(rows, 8, dtype=torch.int32)
        kernels.linear(x, matrix)
        kernels.experts(Share(x, np.zeros((2, 8 * rows), np.int32)), table)
        kernels.owned_experts(x, ids, PairMask(ids.new_ones(16), ids.new_ones(1)), table)
    assert len(checked) >= 5 and variants == checked


@pytest.mark.slow
def test_products_in_fp8_pass():
    kernels, rng = triton_kernels(), np.random.default_rng(0)
    kernels.float8_products |= device.INTERPRETED
    one = random_weight(rng, 128, 128, Encoding(Format.FLOAT8, (128, 128), Format.FLOAT32))
    bench, shape = Bench(kernels, SWEEP), ExpertShape(2, 128, 128, 128, True, Activation.SILU)
    check_experts(bench, shape, {1: Expert(one, one, one)}, 1)
    assert len(bench.passed) == 3


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (OutOfResources(2, 1, "shared memory"), WrongKernel),
        (torch.OutOfMemoryError(), torch.OutOfMemoryError),
    ],
)
def test_a_kernel_is_blamed_if_it_cannot_be_launched_but_not_for_a_full_card(error, raised):
    def probe():
        raise error

    with pytest.raises(raised):
        Bench(triton_kernels(), SWEEP).check("linear", "", probe)


def test_only_a_gpu_is_checked():
    kernels = ReferenceKernels()
    assert bench_for(kernels) is None
    kernels.device = "cuda:1"
    assert bench_for(kernels).kernels is kernels
