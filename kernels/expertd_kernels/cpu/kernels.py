"""The `Kernels` interface over the C++ extension, which packs and checks its inputs."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import starmap
from typing import cast

import numpy as np

from expertd_kernels.cpu import _native, packing, sampling
from expertd_kernels.interface import (
    BLOCK_TOKENS,
    SOFTMAX,
    Activation,
    AnyShare,
    Array,
    Batch,
    Convolution,
    Expert,
    ExpertShape,
    ExpertTable,
    HeadNorms,
    KVCache,
    KVShape,
    Norm,
    Owners,
    Sampling,
    Scan,
    Scores,
    Scoring,
    Selection,
    Share,
    SlotBatch,
    WeightedShare,
    clamp_parts,
    every_row_pairs,
)
from expertd_kernels.memory import reserve
from expertd_kernels.weights import Encoding, Format, Host, InFile, Weight

F32 = np.dtype(np.float32)
_ACTIVATIONS = {activation: _native.Activation[activation] for activation in Activation}


def _part(values: Host | InFile, format: Format) -> Host | tuple[int, int, int, int]:
    if not isinstance(values, InFile):
        return np.ascontiguousarray(values)
    rows, items = values.shape
    return values.fd, values.offset, rows, items * format.storage.itemsize


def _bind(weight: Weight) -> _native.Matrix:
    weight.check()
    format, block, scales, _ = weight.encoding
    if format is Format.MXFP4 and block and block[1] % 32:
        format = Format.NVFP4  # the same values, and kernels that take a scale for each 16
    matrix = _native.Matrix(
        _part(weight.values, format), weight.shape[1], _native.Format[format], weight.bias
    )
    if weight.scaling and scales:
        matrix.scale_by(
            _part(weight.scaling.values, scales),
            _native.Format[scales],
            *weight.scaling.block,
            1.0 if weight.global_scale is None else weight.global_scale.item(),
            None if weight.zeros is None else np.ascontiguousarray(weight.zeros),
        )
    if weight.repacked:
        matrix.mark_repacked()
    if format.traits.codebook:
        matrix.use_codebook(format.traits.codebook())
    return matrix


def _kv_layout(shape: KVShape, weights: Format) -> tuple[tuple[int, int, int], np.dtype[np.floating]]:
    # float16 for 16-bit models: it rounds eight times finer than bfloat16, and the kernel saturates it.
    block = (
        shape.kv_heads,
        1 if shape.latent_dim else 2,
        BLOCK_TOKENS * (shape.head_dim + -shape.head_dim % 16),
    )
    return block, F32 if weights is Format.FLOAT32 else np.dtype(np.float16)


class Table:
    """Refers to each expert's memory without copying it."""

    def __init__(self, shape: ExpertShape) -> None:
        self.shape, self.reading_seconds = shape, 0.0
        kind, numbers = clamp_parts(shape.clamp)
        self.native = _native.Table(
            shape.experts,
            shape.hidden_size,
            shape.intermediate_size,
            shape.output_size,
            shape.gated,
            _ACTIVATIONS[shape.activation],
            _native.ClampKind[kind],
            *(*numbers, 0.0, 0.0)[:2],
        )

    def put(self, index: int, expert: Expert) -> None:
        self.native.put(
            index, _bind(expert.gate) if expert.gate else None, _bind(expert.up), _bind(expert.down)
        )

    def drop(self, index: int) -> None:
        self.native.drop(index)

    def flush(self) -> None:
        """There is no device to tell."""

    def warm_up(self) -> None:
        """There is nothing to compile."""

    def tally(self) -> Host:
        return np.zeros((self.shape.experts, 2), np.int64)


class CpuKernels:
    """With `cores`, the calling thread is pinned to the first, and the helper threads to the others."""

    device, host_weights = "cpu", True

    def __init__(self, threads: int = 1, cores: Sequence[int] = (), build: str | None = None) -> None:
        self.build = build or _native.builds()[0]
        self._cpu = _native.Processor(self.build, threads, cores)
        self.fixed_point = self._cpu.fixed_point()

    def zeros(self, rows: int, width: int) -> Host:
        return np.zeros((rows, width), F32)

    def upload(self, values: Host) -> Host:
        return values

    def download(self, values: Host) -> Host:
        return values

    def concatenate(self, parts: Sequence[Array]) -> Host:
        return (
            np.asarray(parts[0]) if len(parts) == 1 else np.concatenate([np.asarray(part) for part in parts])
        )

    def repack(self, weight: Weight) -> Weight:
        """Reorders its values in place, if products with its format are faster then. No result changes."""
        values = weight.values
        if weight.repacked or not isinstance(values, np.ndarray) or values.dtype != np.uint8:
            return weight
        done = self._cpu.repack(values, weight.shape[1], _native.Format[weight.format])
        return replace(weight, repacked=done)

    def keep_cores(self) -> None:
        """No other process takes turns with this one, so its helper threads stay awake between kernels."""
        self._cpu.keep_cores()

    def router_end(self, socket: int, epoch: int, shapes: Sequence[ExpertShape]) -> _native.RouterEnd:
        return self._cpu.router_end(socket, epoch, [shape.output_size for shape in shapes])

    def worker_end(self, socket: int, epoch: int, residents: _native.Residents) -> _native.WorkerEnd:
        return self._cpu.worker_end(socket, epoch, residents)

    def cache_lock(self) -> _native.CacheLock:
        return _native.CacheLock()

    def residents(
        self, lock: _native.CacheLock, tables: Sequence[ExpertTable], resident: Host, counts: Host
    ) -> _native.Residents:
        return _native.Residents(lock, [cast(Table, table).native for table in tables], resident, counts)

    def matrix(self, weight: Weight, *below: Weight) -> _native.Matrix:
        matrix = _bind(weight)
        for more in below:
            matrix.append(_bind(more))
        return matrix

    def embed(self, table: _native.Matrix, tokens: Array, scale: float) -> Host:
        return self._cpu.embed(table, tokens, scale)

    def linear(self, x: Array, weight: _native.Matrix, norm: Norm | None = None, scale: float = 1.0) -> Host:
        return self._cpu.linear(x, weight, norm, scale, None)

    def linear_heads(self, x: Host, weight: _native.Matrix) -> Host:
        tokens, heads, _ = x.shape
        out = np.empty((heads, tokens, weight.rows // heads), F32)
        self._cpu.linear_heads(x.swapaxes(0, 1), weight, out)
        return out.swapaxes(0, 1)

    def normalize(self, x: Array, norm: Norm) -> Host:
        out = np.empty(x.shape, F32)
        self._cpu.normalize(x, norm.weight, norm.eps, out)
        return out

    def linear_add(self, hidden: Host, x: Array, weight: _native.Matrix, scale: float) -> None:
        self._cpu.linear(x, weight, None, scale, hidden)

    def add(self, hidden: Host, y: Array, scale: float) -> None:
        self._cpu.add(y, scale, hidden)

    def activate(self, x: Array, activation: Activation, times: Array | None = None) -> Host:
        return self._cpu.activate(x, _ACTIVATIONS[activation], times)

    def state(self, count: int, size: int) -> Host:
        return reserve(4 * count * size, huge_pages=True).view(F32).reshape(count, size)

    def convolve(self, x: Array, convolution: Convolution, state: Host, slots: SlotBatch) -> Host:
        weight, bias, dilation, activation = convolution
        return self._cpu.convolve(x, weight, bias, dilation, _ACTIVATIONS[activation], state, slots)

    def scan(self, x: Array, steps: Array, scan: Scan, state: Host, slots: SlotBatch) -> Host:
        return self._cpu.scan(x, steps, scan, state, slots)

    def select(
        self, queries: Array, keys: Array, cache: Host, batch: Batch, group_tokens: int, count: int
    ) -> Selection[Host]:
        visible = np.zeros((len(keys), batch.blocks.shape[1] * BLOCK_TOKENS // group_tokens), np.bool_)
        self._cpu.select(queries, keys, cache, batch, group_tokens, count, visible)
        return Selection(visible, group_tokens)

    def kv_cache(self, shape: KVShape, weights: Format, blocks: int) -> KVCache[Host]:
        block, dtype = _kv_layout(shape, weights)
        memory = reserve(blocks * int(np.prod(block)) * dtype.itemsize, huge_pages=True)
        return KVCache(shape, memory.view(dtype).reshape(blocks, *block))

    def attend(
        self,
        qkv: Array,
        cache: KVCache[Host],
        batch: Batch,
        scale: float,
        sinks: Array | None = None,
        selection: Selection | None = None,
        norms: HeadNorms | None = None,
    ) -> Host:
        shape, blocks = cache
        sizes = shape.head_dim, shape.latent_dim, shape.window or 0
        return self._cpu.attend(qkv, batch, blocks, *sizes, scale, sinks, selection, norms)

    def gate(
        self, hidden: Array, weight: _native.Matrix, norm: Norm | None, top_k: int, scoring: Scoring = SOFTMAX
    ) -> tuple[Host, Host, Host]:
        return self._cpu.gate(hidden, weight, norm, top_k, scoring)

    def split(
        self, x: Array, ids: Array, owners: Owners, workers: int, on_host: Collection[int] = ()
    ) -> tuple[list[Share[Host]], Host]:
        chosen = owners.choose(packing.ints(ids)) if owners.choose else None
        shares, slots = _native.split(x, ids, owners.table, chosen, workers)
        return list(starmap(Share, shares)), slots

    def deal(
        self,
        x: Array,
        ids: Array,
        weights: Array,
        owners: Owners,
        workers: int,
        on_host: Collection[int] = (),
    ) -> list[WeightedShare[Host]]:
        chosen = owners.choose(packing.ints(ids)) if owners.choose else None
        return list(starmap(WeightedShare, _native.deal(x, ids, weights, owners.table, chosen, workers)))

    def expert_table(self, shape: ExpertShape, format: Format | Sequence[Encoding]) -> Table:
        return Table(shape)

    def experts(self, share: AnyShare, table: ExpertTable, out: Host | None = None) -> Host:
        assert isinstance(table, Table)
        if out is None:
            out = np.empty((share.pairs.shape[1], table.shape.output_size), F32)
        table.reading_seconds += self._cpu.experts(share.x, share.pairs, table.native, out)
        return out

    def dense_expert(self, x: Array, table: ExpertTable) -> Host:
        return self.experts(Share(x, every_row_pairs(len(x))), table)

    def combine(self, parts: Sequence[Array], slots: Array, weights: Array, width: int) -> Host:
        return self._cpu.combine(parts, slots, weights, width)

    def sample(self, logits: Array, rows: Sequence[Sampling]) -> list[int]:
        return [sampling.draw(row, how) for row, how in zip(packing.floats(logits), rows, strict=True)]

    def score(self, logits: Array, tokens: Sequence[int], count: int) -> Scores:
        return sampling.score(packing.floats(logits), tokens, count)
