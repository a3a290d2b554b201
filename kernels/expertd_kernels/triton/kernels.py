"""The `Kernels` interface over torch tensors on one device."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from expertd_kernels.interface import (
    BLOCK_TOKENS,
    SOFTMAX,
    Activation,
    AnyShare,
    Batch,
    Convolution,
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
    SlotBatch,
    WeightedShare,
)
from expertd_kernels.on_device import Graph, PairMask, RowFrame
from expertd_kernels.triton import activations, attention, frames, graphs, recurrent, routing, sampling
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.chip import has_float8_cores
from expertd_kernels.triton.dense import Destination, Stack
from expertd_kernels.triton.experts import Table
from expertd_kernels.triton.norms import normalize
from expertd_kernels.triton.selection import select
from expertd_kernels.triton.sums import sum_experts
from expertd_kernels.weights import Encoding, Format, Host, Weight, encodings_of


def _kv_dtype(weights: Format) -> torch.dtype:
    return torch.float32 if weights is Format.FLOAT32 else torch.float16


def _plain(weight: Stack) -> Stack:
    if not (weight.single and weight.single.type.plain):
        raise ValueError("a gate, or a matrix for each head, must be a single plain matrix")
    return weight


class TritonKernels:
    """A product's input is rounded to the weights' format, or to bfloat16 if they are quantised.

    With `float8_products`, the input of FP8 weights is then rounded to FP8. That is the default on a GPU with
    FP8 tensor cores. Sums, and all results, are float32.
    """

    host_weights = False

    def __init__(self, device: str, float8_products: bool | None = None) -> None:
        self.device, self._device = device, torch.device(device)
        self.float8_products = has_float8_cores(self._device) if float8_products is None else float8_products
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def zeros(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, device=self._device)

    def upload(self, values: Host) -> Tensor:
        return gpu.to_device(values, self._device)

    def download(self, values: Tensor | Host) -> Host:
        return values if isinstance(values, np.ndarray) else gpu.to_host([values])[0]

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))

    def matrix(self, weight: Weight, *below: Weight) -> Stack:
        return Stack.of([weight, *below], self._device, float8=self.float8_products)

    def embed(self, table: Stack, tokens: Tensor, scale: float) -> Tensor:
        if not table.single:
            raise ValueError("an embedding table must be a single matrix")
        return table.single.rows(tokens, scale)

    def linear(
        self, x: Tensor, weight: Stack, norm: Norm[Tensor] | None = None, scale: float = 1.0
    ) -> Tensor:
        return weight(x, norm, scale)

    def linear_heads(self, x: Tensor, weight: Stack) -> Tensor:
        return torch.unflatten(_plain(weight)(x), 1, (x.shape[1], -1))

    def normalize(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return normalize(x, norm, torch.float32)

    def linear_add(self, hidden: Tensor, x: Tensor, weight: Stack, scale: float) -> None:
        if hidden.dtype is torch.float32 and hidden.stride(1) == 1:
            weight.project(x, None, Destination(hidden, scale, accumulate=True))
        else:
            self.add(hidden, weight(x), scale)

    def add(self, hidden: Tensor, y: Tensor, scale: float) -> None:
        hidden.add_(y, alpha=scale)

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        return activations.activate_all(x, activation, times)

    def state(self, count: int, size: int) -> Tensor:
        return torch.empty(count, size, device=self._device)

    def convolve(
        self, x: Tensor, convolution: Convolution[Tensor], state: Tensor, slots: SlotBatch[Tensor]
    ) -> Tensor:
        return recurrent.convolve(x, convolution, state, slots)

    def scan(
        self, x: Tensor, steps: Tensor, scan: Scan[Tensor], state: Tensor, slots: SlotBatch[Tensor]
    ) -> Tensor:
        return recurrent.scan(x, steps, scan, state, slots)

    def select(
        self,
        queries: Tensor,
        keys: Tensor,
        cache: Tensor,
        batch: Batch[Tensor],
        group_tokens: int,
        count: int,
    ) -> Selection[Tensor]:
        return select(queries, keys, cache, batch, group_tokens, count)

    def kv_cache(self, shape: KVShape, weights: Format, blocks: int) -> KVCache[Tensor]:
        size = blocks, BLOCK_TOKENS, 1 if shape.latent_dim else 2, shape.kv_heads, shape.head_dim
        return KVCache(shape, torch.empty(size, dtype=_kv_dtype(weights), device=self._device))

    def attend(
        self,
        qkv: Tensor,
        cache: KVCache[Tensor],
        batch: Batch[Tensor],
        scale: float,
        sinks: Tensor | None = None,
        selection: Selection[Tensor] | None = None,
        norms: HeadNorms[Tensor] | None = None,
    ) -> Tensor:
        return attention.attend(qkv, cache, batch, scale, sinks, selection, norms)

    def gate(
        self,
        hidden: Tensor,
        weight: Stack,
        norm: Norm[Tensor] | None,
        top_k: int,
        scoring: Scoring[Tensor] = SOFTMAX,
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden = gpu.packed(hidden, torch.float32)
        logits = _plain(weight).widened(hidden, norm)  # rounding would change which experts win
        return routing.choose(logits, top_k, scoring, hidden, norm)

    def split(
        self, x: Tensor, ids: Tensor, owners: Owners, workers: int, on_host: Collection[int] = ()
    ) -> tuple[Sequence[AnyShare[Tensor]], Tensor]:
        x, ids = gpu.packed(x, torch.float32), gpu.packed(ids, torch.int32)
        if workers == 1 and not on_host:
            return routing.keep_whole(x, ids, len(owners.table))
        return routing.split(x, ids, owners, workers, on_host)

    def deal(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        owners: Owners,
        workers: int,
        on_host: Collection[int] = (),
    ) -> list[WeightedShare[Tensor]]:
        x, weights = gpu.packed(x, torch.float32), gpu.packed(weights, torch.float32)
        return routing.deal(x, gpu.packed(ids, torch.int32), weights, owners, workers, on_host)

    def expert_table(self, shape: ExpertShape, format: Format | Sequence[Encoding]) -> Table:
        return Table(shape, encodings_of(format, shape.block), self._device, float8=self.float8_products)

    def experts(self, share: AnyShare[Tensor], table: ExpertTable, out: Host | None = None) -> Tensor:
        assert isinstance(table, Table)
        if isinstance(share.pairs, Tensor):  # a `Share` may have its pairs on the device too
            y = table.run_unchecked(share.x, share.pairs)
        else:
            y = table.run(share.x, share.pairs)
        if out is not None:
            out[:] = self.download(y)
        return y

    def dense_expert(self, x: Tensor, table: ExpertTable) -> Tensor:
        assert isinstance(table, Table)
        return table.run_dense(x)

    def new_graph(self) -> Graph | None:
        return graphs.PiecewiseGraph(self._device) if self._device.type in graphs.PIECES else None

    def row_format(self, table: ExpertTable) -> Format:
        assert isinstance(table, Table)
        return next(format for format, dtype in gpu.DTYPES.items() if dtype is table.dtype)

    def frame(self, memory: Tensor, rows: int, width: int, top_k: int, format: Format) -> RowFrame[Tensor]:
        return frames.frame(memory, rows, width, top_k, format)

    def pack(self, x: Tensor, ids: Tensor, weights: Tensor, frame: RowFrame[Tensor]) -> None:
        frames.pack(x, ids, weights, frame)

    def owned_experts(self, x: Tensor, ids: Tensor, mask: PairMask[Tensor], table: ExpertTable) -> Tensor:
        assert isinstance(table, Table)
        return table.run_owned(x, ids, mask)

    def sum_experts(
        self,
        outputs: Tensor | None,
        weights: Tensor,
        sums: Tensor | None,
        into: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        return sum_experts(outputs, weights, sums, into, scale)

    def combine(self, parts: Sequence[Tensor], slots: Tensor, weights: Tensor, width: int) -> Tensor:
        return routing.combine(parts, slots, weights, width)

    def sample(self, logits: Tensor, rows: Sequence[Sampling]) -> list[int]:
        return sampling.sample(logits, rows)

    def draw(self, logits: Tensor, settings: Tensor) -> Tensor:
        return sampling.draw(logits, settings)

    def score(self, logits: Tensor, tokens: Sequence[int], count: int) -> Scores:
        return sampling.score(logits, tokens, count)
