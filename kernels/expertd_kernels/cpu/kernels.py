"""Packs inputs and allocates outputs for the C++ extension, which checks them."""

from collections.abc import Collection, Sequence

import numpy as np

from expertd_kernels.cpu import _native, sampling
from expertd_kernels.interface import (
    BLOCK_TOKENS,
    SOFTMAX,
    Array,
    Batch,
    Expert,
    ExpertShape,
    ExpertTable,
    KVCache,
    KVShape,
    Norm,
    Owners,
    Sampling,
    Scores,
    Scoring,
    Share,
)
from expertd_kernels.memory import reserve
from expertd_kernels.weights import Format, Host, InFile, Weight

F32, I32 = np.dtype(np.float32), np.dtype(np.int32)


def _floats(values: Array) -> Host:
    if not isinstance(values, np.ndarray):
        values = values.detach().float().numpy()
    return np.ascontiguousarray(values, F32)


def _ints(values: Array) -> Host:
    ints = np.ascontiguousarray(values)
    return ints if ints.dtype is I32 else ints.clip(-(2**31), 2**31 - 1).astype(I32)  # no wrap into range


def _bind(weight: Weight) -> _native.Matrix:
    bias = None if weight.bias is None else _floats(weight.bias)
    format = _native.Format[weight.format]
    if isinstance(weight.values, InFile):
        matrix = _native.Matrix(weight.values.fd, weight.values.offset, *weight.shape, format, bias)
    else:
        matrix = _native.Matrix(np.ascontiguousarray(weight.values), weight.shape[1], format, bias)
    if weight.scaling:
        matrix.scale_by(np.ascontiguousarray(weight.scaling.values), *weight.scaling.block)
    return matrix


def _kv_layout(shape: KVShape, weights: Format) -> tuple[tuple[int, int, int], np.dtype[np.floating]]:
    # float16 for 16-bit models: it rounds eight times finer than bfloat16, and the kernel saturates it.
    block = (shape.kv_heads, 2, BLOCK_TOKENS * (shape.head_dim + -shape.head_dim % 16))
    return block, F32 if weights is Format.FLOAT32 else np.dtype(np.float16)


class Table:
    """Refers to each expert's memory without copying it."""

    def __init__(self, shape: ExpertShape, format: Format) -> None:
        self.shape, self.reading_seconds = shape, 0.0
        activation = _native.Activation[shape.activation]
        self.native = _native.Table(
            shape.experts,
            shape.width,
            shape.inner,
            shape.out_width,
            shape.gated,
            activation,
            *(shape.clamp or (0.0, 0.0)),
            _native.Format[format],
        )

    def put(self, index: int, expert: Expert) -> None:
        self.native.put(
            index, _bind(expert.gate) if expert.gate else None, _bind(expert.up), _bind(expert.down)
        )

    def drop(self, index: int) -> None:
        self.native.drop(index)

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

    def zeros(self, rows: int, width: int) -> Host:
        return np.zeros((rows, width), F32)

    def upload(self, values: Host) -> Host:
        return values

    def download(self, values: Host) -> Host:
        return values

    def concatenate(self, parts: Sequence[Array]) -> Host:
        return np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)

    def matrix(self, weight: Weight) -> _native.Matrix:
        return _bind(weight)

    def embed(self, table: _native.Matrix, tokens: Array, scale: float) -> Host:
        out = np.empty((len(tokens), table.cols), F32)
        self._cpu.embed(table, _ints(tokens), scale, out)
        return out

    def linear(self, x: Array, weight: _native.Matrix, norm: Norm | None = None, scale: float = 1.0) -> Host:
        out = np.empty((len(x), weight.rows), F32)
        gain, eps = norm or (None, 0.0)
        self._cpu.linear(_floats(x), weight, gain, eps, scale, False, out)
        return out

    def linear_heads(self, x: Array, weight: _native.Matrix) -> Host:
        tokens, heads, _ = x.shape
        out = np.empty((heads, tokens, weight.rows // heads), F32)
        self._cpu.linear_heads(_floats(x.swapaxes(0, 1)), weight, out)
        return out.swapaxes(0, 1)

    def normalize(self, x: Array, norm: Norm) -> Host:
        out = np.empty(x.shape, F32)
        self._cpu.normalize(_floats(x), norm.weight, norm.eps, out)
        return out

    def linear_add(self, hidden: Host, x: Array, weight: _native.Matrix, scale: float) -> None:
        self._cpu.linear(_floats(x), weight, None, 0.0, scale, True, hidden)

    def add(self, hidden: Host, y: Array, scale: float) -> None:
        self._cpu.add(_floats(y), scale, hidden)

    def kv_cache(self, shape: KVShape, weights: Format, blocks: int) -> KVCache:
        block, dtype = _kv_layout(shape, weights)
        memory = reserve(blocks * int(np.prod(block)) * dtype.itemsize, huge_pages=True)
        return KVCache(shape, memory.view(dtype).reshape(blocks, *block))

    def attend(
        self, qkv: Array, cache: KVCache, batch: Batch, scale: float, sinks: Array | None = None
    ) -> Host:
        shape, blocks = cache
        out = np.empty((len(qkv), qkv.shape[1] - 2 * shape.kv_heads * shape.head_dim), F32)
        starts, lengths, table, cos, sin = batch
        self._cpu.attend(
            _floats(qkv),
            cos,
            sin,
            starts,
            lengths,
            table,
            blocks,
            shape.head_dim,
            shape.window or 0,
            scale,
            sinks,
            out,
        )
        return out

    def gate(
        self, hidden: Array, weight: _native.Matrix, norm: Norm | None, top_k: int, scoring: Scoring = SOFTMAX
    ) -> tuple[Host, Host, Host]:
        chosen = (len(hidden), top_k)
        x, ids, weights = np.empty(hidden.shape, F32), np.empty(chosen, I32), np.empty(chosen, F32)
        gain, eps = norm or (None, 0.0)
        self._cpu.gate(_floats(hidden), weight, gain, eps, *scoring, x, ids, weights)
        return x, ids, weights

    def split(
        self, x: Array, ids: Array, owners: Owners, workers: int, on_host: Collection[int] = ()
    ) -> tuple[list[Share], Host]:
        tokens, top_k = ids.shape
        rows = np.empty((tokens * min(top_k, workers), x.shape[1]), F32)
        pairs, slots = np.empty(2 * tokens * top_k, I32), np.empty((tokens, top_k), I32)
        shares, row, pair = [], 0, 0
        ids = _ints(ids)
        chosen = owners.choose(ids) if owners.choose else None
        for sent, count in _native.split(_floats(x), ids, owners.table, chosen, workers, rows, pairs, slots):
            shares.append(Share(rows[row : row + sent], pairs[pair : pair + 2 * count].reshape(2, count)))
            row, pair = row + sent, pair + 2 * count
        return shares, slots

    def expert_table(self, shape: ExpertShape, format: Format) -> Table:
        return Table(shape, format)

    def experts(self, share: Share, table: ExpertTable, out: Host | None = None) -> Host:
        assert isinstance(table, Table)
        if out is None:
            out = np.empty((share.pairs.shape[1], table.shape.out_width), F32)
        table.reading_seconds += self._cpu.experts(_floats(share.x), _ints(share.pairs), table.native, out)
        return out

    def combine(self, parts: Sequence[Array], slots: Array, weights: Array, width: int) -> Host:
        out = np.empty((len(slots), width), F32)
        self._cpu.combine([_floats(part) for part in parts], _ints(slots), _floats(weights), out)
        return out

    def sample(self, logits: Array, rows: Sequence[Sampling]) -> list[int]:
        return [sampling.draw(row, how) for row, how in zip(_floats(logits), rows, strict=True)]

    def score(self, logits: Array, tokens: Sequence[int], count: int) -> Scores:
        return sampling.score(_floats(logits), tokens, count)
