"""What only the CPU kernels promise: the same bits however work is cut, and checks before any access."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

from expertd_kernels import (
    Activation,
    Batch,
    Expert,
    ExpertShape,
    Format,
    InFile,
    KVShape,
    Norm,
    Share,
    Weight,
)
from expertd_kernels.cpu import CpuKernels, builds
from expertd_kernels.memory import reserve
from tests.support.kernels import (
    DTYPES,
    REFERENCE,
    experts,
    floats,
    run_attention,
    run_experts,
    table_of,
    weight,
)

SHAPE = ExpertShape(3, 60, 77, 60, True, Activation.SILU)
each_build = pytest.mark.parametrize("build", builds())


@each_build
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_alone_and_in_a_batch(build, dtype):
    rng, alone, team = np.random.default_rng(0), CpuKernels(1, build=build), CpuKernels(3, build=build)
    x, w, norm = floats(rng, 131, 60), alone.matrix(weight(rng, 99, 60, dtype)), Norm(floats(rng, 60), 1e-5)
    weights, ids = experts(rng, SHAPE, dtype, bias=True), rng.integers(0, 3, 131)
    linear, ffn = team.linear(x, w, norm), run_experts(team, SHAPE, weights, x, [range(131), ids])
    for row in range(131):
        assert (alone.linear(x[row : row + 1], w, norm) == linear[row]).all()
        assert (run_experts(alone, SHAPE, weights, x, [[row], [ids[row]]]) == ffn[row]).all()


@each_build
@pytest.mark.parametrize("shape", [KVShape(2, 10), KVShape(1, 64, window=19)])
@pytest.mark.parametrize("format", [Format.FLOAT32, Format.BFLOAT16])
def test_attention_has_the_same_bits_in_any_chunks(build, shape, format):
    rng = np.random.default_rng(0)
    qkv = [floats(rng, 90, 5 * shape.kv_heads * shape.head_dim) for _ in range(2)]
    decoded = run_attention(CpuKernels(1, build=build), shape, format, qkv[:1], [[1]] * 90, 5)[0]
    for steps in ([[90, 90]], [[17, 1], [3, 80], [70, 9]]):
        assert (run_attention(CpuKernels(3, build=build), shape, format, qkv, steps, 5)[0] == decoded).all()


@each_build
@pytest.mark.parametrize("window", [None, 5, 200])
def test_long_attention_is_right_and_has_the_same_bits_when_threads_share_a_context(build, window):
    shape, rng = KVShape(1, 40, window=window), np.random.default_rng(0)
    qkv = [floats(rng, 600, 9 * 40) * np.float32(rng.choice([1, 5], (600, 1)))]

    def run(kernels, steps):
        return run_attention(kernels, shape, Format.FLOAT32, qkv, [[count] for count in steps], 5)[0]

    whole = run(CpuKernels(1, build=build), [600])
    np.testing.assert_allclose(whole, run(REFERENCE, [600]), rtol=2e-4, atol=2e-4)
    steps = [190, 1, 1, 1, 187, 3, 5, 1, 200, *[1] * 11]
    for threads in (1, 4):
        assert (run(CpuKernels(threads, build=build), steps) == whole).all()


def test_a_large_team_does_each_task_of_jobs_of_any_size_once():
    rng, team = np.random.default_rng(0), CpuKernels(24)
    for turn, rows in enumerate(rng.integers(1, 60, 400)):
        hidden, y = np.zeros((rows, 16384), np.float32), np.ones((rows, 16384), np.float32)
        team.add(hidden, y, 1.0)
        assert (hidden[:, ::4096] == 1).all()
        if turn % 40 == 0:
            time.sleep(0.002)  # so that its helpers sleep


@each_build
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_expert_has_the_same_bits_in_memory_and_in_a_file(build, dtype, tmp_path):
    rng, kernels = np.random.default_rng(0), CpuKernels(3, build=build)
    weights, work = experts(rng, SHAPE, dtype, bias=True), (floats(rng, 4, 60), [[0, 1, 2, 3], [0, 1, 2, 0]])

    def stored(w):
        file.write(b"\0" + w.values.tobytes())  # a checkpoint's tensors need not be aligned
        return Weight(InFile(file.fileno(), file.tell() - w.values.nbytes, w.values.shape), w.format, w.bias)

    with (tmp_path / "weights").open("w+b", buffering=0) as file:
        moved = [Expert(*map(stored, expert)) for expert in weights]
        assert (
            run_experts(kernels, SHAPE, moved, *work) == run_experts(kernels, SHAPE, weights, *work)
        ).all()
        file.truncate(file.tell() - 1)
        with pytest.raises(RuntimeError, match="ends too soon"):
            run_experts(kernels, SHAPE, moved, *work)
        with pytest.raises(ValueError, match="only an expert's"):
            kernels.linear(work[0], kernels.matrix(moved[0].up))


@pytest.mark.slow
def test_offsets_beyond_two_billion_elements():
    rows, width, kernels = 2**21 + 2, 1024, CpuKernels(2)
    values = reserve(rows * width * 2, huge_pages=False).view(np.float16).reshape(rows, width)
    values[-1] = 0.5
    matrix = kernels.matrix(Weight(values, Format.FLOAT16))
    assert (kernels.embed(matrix, np.int32([rows - 1]), 1.0) == 0.5).all()
    assert kernels.linear(np.ones((1, width), np.float32), matrix)[0, -2:].tolist() == [0, 512]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([[4], [0]], "row 4 is outside"),
        ([[-1], [0]], "row -1"),
        ([[0], [3]], "expert 3 is outside"),
        ([[0], [2]], "not in"),
    ],
)
def test_bad_pairs_are_refused(pairs, message):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=message):
        run_experts(CpuKernels(), SHAPE, experts(rng, SHAPE)[:2], floats(rng, 4, 60), pairs)


def test_bad_shapes_strides_and_ids_are_refused():
    rng, kernels = np.random.default_rng(0), CpuKernels()
    w, x, table = (
        kernels.matrix(weight(rng, 5, 60)),
        floats(rng, 1, 60),
        table_of(kernels, SHAPE, experts(rng, SHAPE)),
    )
    with pytest.raises(ValueError, match=r"x has shape \[1, 59\]"):
        kernels.linear(x[:, 1:], w)
    with pytest.raises(ValueError, match="token 2147483647 is outside"):
        kernels.embed(w, np.int64([2**32]), 1.0)
    with pytest.raises(ValueError, match="gate has shape"):
        table.put(0, Expert(*[weight(rng, 5, 60)] * 3))
    with pytest.raises(TypeError):  # a copy would lose the result
        kernels.experts(Share(x, np.int32([[0], [0]])), table, np.empty((1, 120), np.float32)[:, ::2])
    with pytest.raises(ValueError, match="slot 1 is outside"):
        kernels.combine([x], np.int32([[1]]), np.float32([[1]]), 60)
    cache, angles = kernels.kv_cache(KVShape(1, 20), Format.FLOAT32, 2), floats(rng, 1, 10)
    for length, block, message in [(1, 2, "block 2 is outside"), (17, 0, "length 17 is outside")]:
        with pytest.raises(ValueError, match=message):
            kernels.attend(
                x,
                cache,
                Batch(np.int32([0, 1]), np.int32([length]), np.int32([[block]]), angles, angles),
                1.0,
            )


def test_an_input_of_any_layout_gives_the_bits_of_a_packed_one():
    rng, kernels = np.random.default_rng(0), CpuKernels()
    x, w = floats(rng, 3, 60), kernels.matrix(weight(rng, 5, 60))
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in [np.asfortranarray(x), x.astype(">f4"), x.astype(np.float64), unaligned, torch.tensor(x)]:
        assert (kernels.linear(given, w) == kernels.linear(x, w)).all()
    for wrong in [x[0], "text", None]:
        with pytest.raises(TypeError):
            kernels.linear(wrong, w)
    with pytest.raises(TypeError):
        kernels.add(np.frombuffer(x.tobytes(), np.float32).reshape(x.shape), x, 1.0)  # it is read-only


@pytest.mark.parametrize("threads", [2, 3, 9])
def test_each_task_runs_once_however_few_there_are(threads):
    rng, alone, team = np.random.default_rng(0), CpuKernels(1), CpuKernels(threads)
    for rows in range(1, 1400, 47):
        x, w = floats(rng, 1, 8), alone.matrix(weight(rng, rows, 8))
        total, expected = np.zeros((2, 1, rows), np.float32)
        for _ in range(50):
            team.linear_add(total, x, w, 1.0)
            alone.linear_add(expected, x, w, 1.0)
        assert (total == expected).all()


def test_a_kernel_releases_the_gil():
    """Only another thread can see the output half written."""
    rng, kernels = np.random.default_rng(0), CpuKernels(build="portable")
    x, w = np.ones((2048, 1024), np.float32), kernels.matrix(weight(rng, 1024, 1024))
    out, seen = np.zeros_like(x), set()
    thread = threading.Thread(target=kernels.linear_add, args=(out, x, w, 1.0))
    thread.start()
    while thread.is_alive():
        seen.add(tuple(value != 0 for value in out[::2047, 0].tolist()))
        time.sleep(0.001)
    assert (True, False) in seen


def test_a_cpu_worker_imports_neither_torch_nor_triton():
    code = (
        "import sys, expertd.worker.main; assert not {'torch', 'triton', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
