"""Compiles the Triton kernels for real chips, on any host, and checks the machine code.

Calls go through `TritonKernels` and Triton's own dispatch; only the driver is replaced, and nothing runs.
Every tile that the table can choose must compile, fit the chip's shared memory, and use tensor cores for
16-bit and FP8 products. Every kernel of the package is compiled for every chip, and every format and
activation for one. After the server's warm-up, no size of batch may need another compilation.
"""

import argparse
import ast
import collections
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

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
    HeadNorms,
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
from expertd_kernels.on_device import PairMask, frame_parts
from expertd_kernels.triton import TritonKernels, device

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227}
WIDTH, INNER, EXPERTS, TOP_K = 2048, 768, 128, 8  # Qwen3-30B-A3B's
HEADS, KV = 32, KVShape(4, 128)
VOCABULARY = 151_936
FLOAT8_FROM = 89
MMA = r"(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)"
FLOAT8_MMA = MMA + r"\S*(?:e4m3\.e4m3|f8f6f4)"
# The three chips with the least room share the variants.
EVERY_FLOAT_ON, EVERY_ACTIVATION_ON, EVERY_FORMAT_ON = 80, 86, 89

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
        self.compiled.setdefault(compiled.hash, compiled)

    def compiled_since(self, warm: set[str]) -> list[str]:
        return [
            f"{self.compiled[key].name} was compiled after warm-up" for key in self.compiled.keys() - warm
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


def ints(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int32)


def decode_experts(kernels, table, tokens: int) -> None:
    """With the router's own rows, and with those of another GPU."""
    x, weights, ids = torch.empty(tokens, WIDTH), torch.empty(tokens, TOP_K), ints(tokens, TOP_K)
    mask = PairMask(ints(table.shape.experts + 1)[1:], ints(2)[1:])
    for rows in (x, x.to(table.dtype)):
        outputs = kernels.owned_experts(rows, ids, mask, table)
        kernels.sum_experts(outputs, weights, None, x)
        kernels.sum_experts(outputs, weights, rows[None])
    kernels.dense_expert(x, table)


def step(kernels, format, table, sequences: int, each: int, blocks: int) -> None:
    """One layer's launches. The values mean nothing."""
    tokens, norm, head_norm = sequences * each, *(Norm(torch.ones(n), 1e-6) for n in (WIDTH, KV.head_dim))
    hidden, angles = torch.empty(tokens + 1, WIDTH)[1:], torch.empty(tokens, KV.head_dim // 2)
    matrix = kernels.matrix(weight(EXPERTS, WIDTH, format))
    kernels.embed(matrix, ints(tokens), 1.0)
    kernels.linear_add(kernels.linear(hidden, matrix, norm), hidden, matrix, 1.0)
    batch = Batch(ints(sequences + 1), ints(sequences), ints(sequences, blocks), angles, angles)
    qkv = torch.empty(tokens, (HEADS + 2 * KV.kv_heads) * KV.head_dim)
    kernels.attend(qkv, kernels.kv_cache(KV, format, 1), batch, 0.1, norms=HeadNorms(head_norm, head_norm))
    x, ids, weights = kernels.gate(hidden, matrix, norm, TOP_K)
    (share,), slots = kernels.split(x, ids, Owners(np.zeros(EXPERTS, np.int32)), 1)
    kernels.combine([kernels.experts(share, table)] if table else [], slots, weights, WIDTH)
    sizes = tokens, WIDTH, TOP_K, format
    kernels.pack(x, ids, weights, kernels.frame(torch.empty(sum(frame_parts(*sizes))), *sizes))
    kernels.draw(torch.empty(sequences, VOCABULARY), torch.empty(sequences, 5))
    if table:
        decode_experts(kernels, table, tokens)


def quantised(chip, kernels, encodings, multiply_dense: bool = True) -> list[str]:
    """An expert with these three matrices. The last is also an embedding table, and a dense matrix."""
    table = kernels.expert_table(ExpertShape(1, WIDTH, INNER, WIDTH, True, Activation.SILU), encodings)
    sizes = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
    table.put(0, Expert(*(quantised_weight(*size, one) for size, one in zip(sizes, encodings, strict=True))))
    dense = kernels.matrix(quantised_weight(WIDTH, WIDTH, encodings[-1]))
    norm = Norm(torch.ones(WIDTH), 1e-6)

    def run_dense(tokens: int) -> None:
        x = kernels.embed(dense, torch.zeros(tokens + 1, dtype=torch.int32)[1:], 1.0)
        if multiply_dense:
            kernels.linear(x, dense, norm)

    table.warm_up()
    run_dense(3)
    warm = set(chip.compiled)
    for tokens in (1, 16, 17, 512):
        run_dense(tokens)
        decode_experts(kernels, table, tokens)
        kernels.experts(Share(torch.empty(1, WIDTH), np.zeros((2, tokens), np.int32)), table)
    return chip.compiled_since(warm)


def other_experts(kernels) -> None:
    """Ragged, mixed and clamped experts, at published sizes."""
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


def other_families(kernels, every_kind: bool) -> None:
    """Latent attention and a grouped gate. `every_kind` adds sinks, wide heads and a stack of matrices."""
    kernels.linear_heads(
        torch.empty(1, 128, 192)[..., :128], kernels.matrix(weight(1024, 128, Format.BFLOAT16))
    )
    kinds = [(128, KVShape(1, 576, latent_dim=512), None)]
    if every_kind:
        kinds += [(64, KVShape(8, 64, 128), torch.zeros(64)), (16, KVShape(2, 512), None)]
        stack = kernels.matrix(*(quantised_weight(rows, 7168, SCALED[0]) for rows in (1536, 576)))
        kernels.linear(torch.empty(1, 7168), stack)
    for heads, kv, sinks in kinds:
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


def launched_kernels() -> set[str]:
    """The package's Triton functions that no other calls, which are those that the host launches."""
    trees = [ast.parse(path.read_text()) for path in Path(device.__file__).parent.glob("*.py")]
    functions = [node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)]
    jitted = [one for one in functions if any("triton.jit" in ast.unparse(d) for d in one.decorator_list)]
    calls = [node for one in jitted for node in ast.walk(one) if isinstance(node, ast.Call)]
    return {one.name for one in jitted} - {ast.unparse(call.func).rpartition(".")[2] for call in calls}


def operand_types(compiled) -> set[str]:
    """Those of its products, as Triton's IR names them."""
    return set(re.findall(r"tt\.dot .* : tensor<\d+x\d+x(\w+)>", compiled.asm["ttir"]))


def inspect(compiled) -> tuple[int, int]:
    """Registers a thread, and bytes of stack that they spill to."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return registers, stack


def check(capability: int, verbose: bool) -> tuple[str, list[str]]:
    chip, kernels, faults = Chip(capability), TritonKernels("cpu", capability >= FLOAT8_FROM), []
    shape = ExpertShape(EXPERTS, WIDTH, INNER, WIDTH, True, Activation.SILU)
    for format in PLAIN if capability == EVERY_FLOAT_ON else [Format.BFLOAT16]:
        table, up = (
            kernels.expert_table(shape, format),
            torch.empty(INNER, WIDTH, dtype=device.DTYPES[format]),
        )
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
    faults += quantised(chip, kernels, [SCALED[0]] * 3)
    other_families(kernels, capability == EVERY_ACTIVATION_ON)
    hybrids(kernels)
    if capability == EVERY_ACTIVATION_ON:
        other_experts(kernels)
    if capability == EVERY_FORMAT_ON:
        for encoding in QUANTISED:
            faults += quantised(chip, kernels, [encoding] * 3, multiply_dense=False)
        left_out = set(Format) - {*PLAIN, *(f for one in QUANTISED for f in (one.format, one.scales))}
        faults += [f"{format} was not compiled" for format in left_out]

    names = {compiled.name for compiled in chip.compiled.values()}
    faults += [f"{name} was not compiled" for name in sorted(launched_kernels() - names)]
    worst, in_float8 = collections.defaultdict(int), set()
    for compiled in chip.compiled.values():
        (registers, stack), shared, types = (
            inspect(compiled),
            compiled.metadata.shared,
            operand_types(compiled),
        )
        name, halves = f"{compiled.name} {sorted(types)}", bool(types - {"f32"})
        if verbose:
            copies = "cp.async" in compiled.asm["ptx"]
            print(capability, name, f"{shared=} {registers=} {stack=} {copies=}", flush=True)
        if shared > SHARED_KIB[capability] << 10:
            faults.append(f"{name} needs {shared} bytes of shared memory")
        if halves and not re.search(MMA, compiled.asm["ptx"]):
            faults.append(f"{name} uses no tensor cores")
        if "f8E4M3FN" in types:
            in_float8.add(compiled.name)
            if not re.search(FLOAT8_MMA, compiled.asm["ptx"]):
                faults.append(f"{name} uses no FP8 tensor cores")
        for figure, value in [("shared", shared), ("registers", registers), (f"stack {halves}", stack)]:
            worst[figure] = max(worst[figure], value)
    if in_float8 != ({"experts_up", "experts_down", "linear_tiles"} if capability >= FLOAT8_FROM else set()):
        faults.append(f"the kernels with FP8 products are {sorted(in_float8)}")
    row = f"| sm_{capability} | {len(chip.compiled)} |"
    row += f" {worst['shared'] >> 10} of {SHARED_KIB[capability]} KiB |"
    row += f" {worst['registers']} | {worst['stack True']} B | {worst['stack False']} B |"
    return row, [f"sm_{capability}: {fault}" for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", nargs="*", type=int, help=f"some of {list(SHARED_KIB)} (default: all)")
    parser.add_argument("-v", "--verbose", action="store_true", help="print a line for each kernel")
    options = parser.parse_args()
    if unknown := set(options.chips) - SHARED_KIB.keys():
        parser.error(f"there is no chip {min(unknown)}")
    with ProcessPoolExecutor(
        min(len(os.sched_getaffinity(0)), 5), multiprocessing.get_context("spawn")
    ) as pool:
        rows, faults = zip(
            *pool.map(partial(check, verbose=options.verbose), options.chips or SHARED_KIB), strict=True
        )
    print("| Chip | Kernels | Shared memory | Most registers | Spill, tensor cores | Spill, others |")
    print("|---" * 6 + "|", *rows, sep="\n")
    sys.exit("\n".join(fault for some in faults for fault in some) or None)


if __name__ == "__main__":
    main()
