"""Inputs for the kernels, and ways to run one on any implementation."""

import inspect
import itertools
import os

import numpy as np
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from expertd_kernels import BLOCK_TOKENS, PLAIN, Batch, Expert, Format, Share, SlotBatch, Weight
from expertd_kernels.reference import Dense, ReferenceKernels

REFERENCE = ReferenceKernels()
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# `make gpu-check` names a GPU here. Its host may have no build of the CPU kernels.
GPU = os.environ.get("EXPERTD_TEST_DEVICE")


class RoundingDense(Dense):
    def __call__(self, x):
        groups = x.float().unflatten(-1, (-1, 32))
        peaks = groups.abs().amax(-1, keepdim=True)
        levels = (groups * (127 / peaks.clamp(min=1e-30).double()).float()).round()
        return super().__call__((levels * peaks / 127).flatten(-2))


class RoundingReference(ReferenceKernels):
    """As on a CPU, a block format's input is rounded to 8 bits, in groups of 32 columns."""

    def matrix(self, weight, *below):
        dense = super().matrix(weight, *below)
        return (
            dense if weight.format in (*PLAIN, Format.FLOAT8) or weight.format.bits else RoundingDense(*dense)
        )


ROUNDING = RoundingReference()


def triton_kernels(float8_products=False):
    """FP8 products have a tolerance of their own, so a test must ask for them."""
    from expertd_kernels.triton import TritonKernels

    return TritonKernels(GPU or "cpu", float8_products)


def cpu_kernels(build=None):
    from expertd_kernels.cpu import CpuKernels

    return CpuKernels(threads=3, build=build)


def implementations():
    """Each one's name, and how to make it."""
    if GPU:
        return {"triton": triton_kernels}
    from expertd_kernels.cpu import builds

    return {build: lambda build=build: cpu_kernels(build) for build in builds()} | {"triton": triton_kernels}


def is_triton(kernels):
    return type(kernels).__name__ == "TritonKernels"


def for_all(*strategies):
    """Hypothesis's `given`, with fewer examples for Triton: each is interpreted, or compiled anew."""

    def decorate(test):
        def run(**fixtures):
            @seed(test.__name__ + str(fixtures.get("activation")))
            @settings(max_examples=8 if is_triton(fixtures["kernels"]) else 40)
            @given(st.tuples(*strategies))
            def check(drawn):
                test(*fixtures.values(), *drawn)

            check()

        run.__signature__ = inspect.Signature(
            list(inspect.signature(test).parameters.values())[: -len(strategies)]
        )
        return run

    return decorate


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def weight(rng, rows, cols, dtype=torch.float32, bias=False):
    values = torch.tensor(floats(rng, rows, cols) / cols**0.5).to(dtype)
    return Weight.of(values, torch.tensor(floats(rng, rows)) if bias else None)


def experts(rng, shape, dtype=torch.float32, bias=False):
    def one():
        gate, up = (weight(rng, shape.intermediate_size, shape.hidden_size, dtype, bias) for _ in range(2))
        return Expert(
            gate if shape.gated else None,
            up,
            weight(rng, shape.output_size, shape.intermediate_size, dtype, bias),
        )

    return [one() for _ in range(shape.experts)]


def table_of(kernels, shape, weights):
    table = kernels.expert_table(shape, [(matrix or weights[0].up).encoding for matrix in weights[0]])
    for index, expert in enumerate(weights):
        table.put(index, expert)
    return table


def run_experts(kernels, shape, weights, x, pairs):
    share = Share(kernels.upload(x), np.array(pairs, np.int32).reshape(2, -1))
    return kernels.download(kernels.experts(share, table_of(kernels, shape, weights)))


def run_recurrence(kernels, run, slot_size, sequences, steps):
    """As `run_attention`, with `run(x, state, slots)`. A step also saves the state after its first row."""
    state, sources, free = kernels.state(2 * len(sequences) * len(steps), slot_size), {}, itertools.count()
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    for counts in steps:
        rows = {s: sequences[s][done[s] : done[s] + count] for s, count in enumerate(counts) if count}
        starts = np.cumsum([0, *map(len, rows.values())])
        targets = np.full(starts[-1], -1)
        for row in {*starts[:-1], *(starts[1:] - 1)}:
            targets[row] = next(free)
        indices = starts, [sources.get(s, -1) for s in rows], targets
        slots = SlotBatch(*(kernels.upload(np.int32(one)) for one in indices))
        out = kernels.download(run(kernels.upload(np.concatenate(list(rows.values()))), state, slots))
        for s, own, end in zip(rows, np.split(out, starts[1:-1]), starts[1:], strict=True):
            outputs[s].append(own)
            done[s], sources[s] = done[s] + len(own), targets[end - 1]
    return [np.concatenate(own) for own in outputs]


def run_attention(kernels, shape, format, sequences, steps, rotary_half, sinks=None, indexer=None):
    """`sequences` are qkv arrays; each step says how many more rows each takes. Gives each one's output.

    `indexer` is the size of its heads, and its group's tokens and count. It reads the first columns of qkv.
    """
    longest = max(-(-len(qkv) // BLOCK_TOKENS) for qkv in sequences)
    blocks = np.random.default_rng(0).permutation(longest * len(sequences)).reshape(len(sequences), -1)
    cache = kernels.kv_cache(shape, format, blocks.size)
    group_keys = indexer and kernels.state(blocks.size, BLOCK_TOKENS // indexer[1] * indexer[0])
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    for counts in steps:
        spans = {s: np.arange(done[s], done[s] + count) for s, count in enumerate(counts) if count}
        starts = np.cumsum([0, *map(len, spans.values())])
        angles = np.outer(np.concatenate(list(spans.values())), 0.7 ** np.arange(rotary_half))
        indices = [starts, np.array([span[-1] + 1 for span in spans.values()]), blocks[list(spans)]]
        arrays = [a.astype(np.int32) for a in indices] + [
            f(angles).astype(np.float32) for f in (np.cos, np.sin)
        ]
        qkv = kernels.upload(np.concatenate([sequences[s][span] for s, span in spans.items()]))
        batch, selection = Batch(*map(kernels.upload, arrays)), None
        if indexer:
            size, *groups = indexer
            selection = kernels.select(qkv[:, size : 4 * size], qkv[:, :size], group_keys, batch, *groups)
        out = kernels.download(
            kernels.attend(
                qkv,
                cache,
                batch,
                shape.head_dim**-0.5,
                None if sinks is None else kernels.upload(sinks),
                selection,
            )
        )
        for s, rows in zip(spans, np.split(out, starts[1:-1]), strict=True):
            outputs[s].append(rows)
            done[s] += len(rows)
    return [np.concatenate(rows) for rows in outputs]
