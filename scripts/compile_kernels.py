"""Compiles the Triton kernels for real chips, on any host, and checks the machine code.

Calls go through `TritonKernels` and Triton's own dispatch; only the driver is replaced, and nothing runs.
Every tile that the table can choose must compile, fit the chip's shared memory, and use tensor cores for
16-bit products. Every format is compiled for one chip, and a few for all. After the server's warm-up, no
size of batch may need another compilation.
"""

import collections
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

os.environ["TRITON_INTERPRET"] = "0"

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from expertd_kernels import (
    PLAIN,
    WHOLE,
    Activation,
    Batch,
    Clamp,
    Convolution,
    Encoding,
    Expert,
    ExpertShape,
    Format,
    KVShape,
    Norm,
    Owners,
    Scaling,
    Scan,
    ScanShape,
    Scoring,
    Share,
    SlotBatch,
    Softcap,
    SwigluClamp,
    Weight,
)
from expertd_kernels.triton import TritonKernels, device

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227}
WIDTH, INNER, EXPERTS, TOP_K = 2048, 768, 128, 8  # Qwen3-30B-A3B's
HEADS, KV = 32, KVShape(4, 128)
PRODUCTS = ("experts_up", "experts_down", "linear_quantised", "attend_tiles")
# The two chips with the least room share the variants.
OTHER_FAMILIES_ON, EVERY_FORMAT_ON = 86, 89

# How the formats whose scales lie apart are published.
SCALED = [
    Encoding(Format.FLOAT8, (128, 128), Format.FLOAT32),
    Encoding(Format.FLOAT8, (1, WHOLE), Format.BFLOAT16),
    Encoding(Format.MXFP4, (1, 32), Format.POWER),
    Encoding(Format.NVFP4, (1, 16), Format.FLOAT8),
    Encoding(Format.UINT4, (1, 32), Format.BFLOAT16),
    Encoding(Format.UINT4, (1, 128), Format.FLOAT16, zeros=True),
    Encoding(Format.UINT8, (1, WHOLE), Format.FLOAT32),
]
QUANTISED = SCALED + [Encoding(format) for format in Format if format.traits.gguf or format.bits]
COMMON = Encoding(Format.Q4_K), SCALED[0], Encoding(Format.Q6_K)  # for every chip


class Chip:
    """Stands in for Triton's driver, and keeps what is compiled."""

    def __init__(self, capability: int) -> None:
        self.capability, self.compiled = capability, {}
        triton.runtime.driver.set_active(self)
        device.shared_memory = lambda _: SHARED_KIB[capability] << 10
        device.launch = self.launch

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, _):
        return 0

    def launch(self, kernel, grid, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        self.compiled.setdefault(compiled.hash, (compiled, arguments[0].dtype))

    def compiled_since(self, warm: set[str]) -> list[str]:
        return [
            f"{self.compiled[key][0].name} was compiled after warm-up" for key in self.compiled.keys() - warm
        ]


def weight(rows: int, columns: int, format: Format) -> Weight:
    return Weight(np.zeros((rows, columns), format.storage), format)


def quantised_weight(rows: int, columns: int, encoding: Encoding) -> Weight:
    format, block, scales, zeros = encoding
    values = np.zeros((rows, format.row_items(columns)), format.storage)
    if not block:
        return Weight(values, format, columns=columns)
    grid = triton.cdiv(rows, block[0]), triton.cdiv(columns, block[1])
    scaling, points = Scaling(np.zeros(grid, scales.storage), block), np.zeros(grid, np.uint8)
    return Weight(values, format, scaling=scaling, scale_format=scales, zeros=points if zeros else None)


def step(kernels, format, table, sequences: int, each: int, blocks: int) -> None:
    """One layer's launches. The values mean nothing."""
    tokens, norm = sequences * each, Norm(torch.ones(WIDTH), 1e-6)
    hidden, angles = torch.empty(tokens + 1, WIDTH)[1:], torch.empty(tokens, KV.head_dim // 2)
    kernels.linear(hidden, kernels.matrix(weight(1, WIDTH, format)), norm)
    indices = (
        torch.empty(size, dtype=torch.int32) for size in (sequences + 1, sequences, (sequences, blocks))
    )
    qkv = torch.empty(tokens, (HEADS + 2 * KV.kv_heads) * KV.head_dim)
    kernels.attend(qkv, kernels.kv_cache(KV, format, 1), Batch(*indices, angles, angles), 0.1)
    x, ids, weights = kernels.gate(hidden, kernels.matrix(weight(EXPERTS, WIDTH, format)), norm, TOP_K)
    (share,), slots = kernels.split(x, ids, Owners(np.zeros(EXPERTS, np.int32)), 1)
    kernels.combine([kernels.experts(share, table)] if table else [], slots, weights, WIDTH)


def quantised(chip, kernels, encodings) -> list[str]:
    """An expert with these three matrices, and each as a dense one. The last is also an embedding table."""
    table = kernels.expert_table(ExpertShape(1, WIDTH, INNER, WIDTH, True, Activation.SILU), encodings)
    sizes = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
    table.put(0, Expert(*(quantised_weight(*size, one) for size, one in zip(sizes, encodings, strict=True))))
    dense = [kernels.matrix(quantised_weight(WIDTH, WIDTH, one)) for one in encodings]

    def run_dense(tokens: int) -> None:
        x = kernels.embed(dense[-1], torch.zeros(tokens + 1, dtype=torch.int32)[1:], 1.0)
        for matrix in dense:
            kernels.linear(x, matrix)

    table.warm_up()
    run_dense(3)
    warm = set(chip.compiled)
    for tokens in (1, 16, 17, 512):
        run_dense(tokens)
        kernels.experts(Share(torch.empty(1, WIDTH), np.zeros((2, tokens), np.int32)), table)
    return chip.compiled_since(warm)


def other_families(kernels) -> None:
    """Ragged, mixed and clamped experts, sinks, latent attention and a grouped gate, at published sizes."""
    for activation in set(Activation) - {Activation.SILU}:
        ragged = ExpertShape(5, 1000, 1000, 1000, activation is Activation.GELU_TANH, activation)
        kernels.expert_table(ragged, Format.BFLOAT16).warm_up()
    for format, width, inner, clamp, block in [
        (Format.FLOAT8, 7168, 2048, SwigluClamp(10.0), (128, 128)),
        (Format.BFLOAT16, 2304, 1152, Softcap(4.0, 25.0), None),
        (Format.MXFP4, 2880, 2880, Clamp(7.0, 1.702), (1, 32)),
        (Format.MXFP4_GGUF, 2880, 2880, Clamp(7.0, 1.702), None),
        ([Encoding(Format.FLOAT32)] * 2 + [Encoding(Format.Q8_0)], WIDTH, INNER, None, None),
        ([Encoding(format) for format in PLAIN], WIDTH, INNER, None, None),
    ]:
        kernels.expert_table(
            ExpertShape(32, width, inner, width, True, Activation.SILU, clamp, block), format
        ).warm_up()
    for heads, kv, sinks in [
        (64, KVShape(8, 64, 128), torch.zeros(64)),
        (128, KVShape(1, 576, latent_dim=512), None),
        (16, KVShape(2, 512), None),
    ]:
        for tokens, blocks in [(3, 1), (1, 1), (1, 256)]:
            indices, angles = (
                (torch.empty(size, dtype=torch.int32) for size in (2, 1, (1, blocks))),
                torch.empty(tokens, 32),
            )
            qkv, cache = (
                torch.empty(tokens, (heads + (1 if kv.latent_dim else 2) * kv.kv_heads) * kv.head_dim),
                kernels.kv_cache(kv, Format.BFLOAT16, 1),
            )
            kernels.attend(qkv, cache, Batch(*indices, angles, angles), 0.1, sinks)
    how = Scoring(True, True, 2.5, 8, 4, torch.zeros(256))
    kernels.gate(torch.empty(1, 64), kernels.matrix(weight(256, 64, Format.BFLOAT16)), None, 8, how)


def hybrids(kernels) -> None:
    """Gated DeltaNet, Mamba 2 and Qwen's sparse attention, at published sizes."""
    slots = SlotBatch(*(torch.empty(size, dtype=torch.int32) for size in (2, 1, 3)))
    for shape in (ScanShape(32, 16, 128, 128, delta=True), ScanShape(64, 8, 128, 64, delta=False)):
        x, vector = torch.empty(3, shape.channels), torch.empty(shape.heads)
        convolution = Convolution(torch.empty(4, shape.channels), None if shape.delta else x[0])
        kernels.convolve(x, convolution, kernels.state(1, 3 * shape.channels), slots)
        scan, steps = (
            Scan(shape, vector, vector, None if shape.delta else vector),
            shape.heads * (1 + shape.delta),
        )
        kernels.scan(x, torch.empty(3, steps), scan, kernels.state(1, shape.slot_size), slots)
        kernels.activate(x, Activation.SILU, x)
    batch = Batch(*(torch.empty(size, dtype=torch.int32) for size in (2, 1, (1, 1))), *torch.empty(2, 3, 32))
    selection = kernels.select(torch.empty(3, 512), torch.empty(3, 128), kernels.state(1, 512), batch, 4, 512)
    cache = kernels.kv_cache(KVShape(2, 256), Format.BFLOAT16, 1)
    kernels.attend(torch.empty(3, 28 * 256), cache, batch, 0.1, None, selection)


def inspect(compiled) -> tuple[int, int, bool]:
    """Registers a thread, bytes of stack that they spill to, and whether tensor cores are used."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return registers, stack, bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", compiled.asm["ptx"]))


def check(capability: int) -> tuple[str, list[str]]:
    chip, kernels, faults = Chip(capability), TritonKernels("cpu"), []
    shape = ExpertShape(EXPERTS, WIDTH, INNER, WIDTH, True, Activation.SILU)
    for format in PLAIN:
        table, up = kernels.expert_table(shape, format), kernels.matrix(weight(INNER, WIDTH, format)).values
        for index in range(EXPERTS):
            table.put(index, Expert(*(Weight(values, format) for values in (up, up, up.view(WIDTH, INNER)))))
        table.warm_up()
        for sizes in [(1, 3, 1), (1, 1, 1), (1, 1, 256)]:  # as in `expertd.router.engine.warmup`
            step(kernels, format, None, *sizes)
        warm = set(chip.compiled)
        for sizes in [
            (1, 1, 16),
            (3, 1, 33),
            (16, 1, 64),
            (17, 1, 99),
            (2, 16, 3),
            (1, 513, 33),
            (4, 512, 32),
        ]:
            step(kernels, format, table, *sizes)
        faults += chip.compiled_since(warm)
    faults += quantised(chip, kernels, COMMON)
    if capability == OTHER_FAMILIES_ON:
        other_families(kernels)
        hybrids(kernels)
    if capability == EVERY_FORMAT_ON:
        for encoding in QUANTISED:
            faults += quantised(chip, kernels, [encoding] * 3)
        left_out = set(Format) - {*PLAIN, *(f for one in QUANTISED for f in (one.format, one.scales))}
        faults += [f"{format} was not compiled" for format in left_out]

    worst = collections.defaultdict(int)
    for compiled, dtype in chip.compiled.values():
        registers, stack, tensor_cores = inspect(compiled)
        shared, halves = compiled.metadata.shared, dtype.itemsize == 2
        if "-v" in sys.argv:
            copies = "cp.async" in compiled.asm["ptx"]
            print(
                capability, compiled.name, dtype, f"{shared=} {registers=} {stack=} {tensor_cores=} {copies=}"
            )
        if shared > SHARED_KIB[capability] << 10:
            faults.append(f"{compiled.name} in {dtype} needs {shared} bytes of shared memory")
        if compiled.name in PRODUCTS and halves and not tensor_cores:
            faults.append(f"{compiled.name} in {dtype} uses no tensor cores")
        for name, value in [("shared", shared), ("registers", registers), (f"stack {halves}", stack)]:
            worst[name] = max(worst[name], value)
    row = f"| sm_{capability} | {len(chip.compiled)} |"
    row += f" {worst['shared'] >> 10} of {SHARED_KIB[capability]} KiB |"
    row += f" {worst['registers']} | {worst['stack True']} B | {worst['stack False']} B |"
    return row, [f"sm_{capability}: {fault}" for fault in faults]


def main() -> None:
    with ProcessPoolExecutor(
        min(len(os.sched_getaffinity(0)), 5), multiprocessing.get_context("spawn")
    ) as pool:
        rows, faults = zip(*pool.map(check, SHARED_KIB), strict=True)
    print("| Chip | Kernels | Shared memory | Most registers | Worst spill, 16-bit | Worst spill, float32 |")
    print("|---" * 6 + "|", *rows, sep="\n")
    sys.exit("\n".join(fault for some in faults for fault in some) or None)


if __name__ == "__main__":
    main()
