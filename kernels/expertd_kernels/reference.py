"""The kernels in plain PyTorch: slow and obvious. Tests compare every fast kernel with these."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from expertd_kernels.interface import (
    BLOCK_TOKENS,
    SOFTMAX,
    Activation,
    AnyShare,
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
from expertd_kernels.weights import Encoding, Format, Host, InFile, Weight

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.RELU: functional.relu,
    Activation.RELU2: lambda x: functional.relu(x).square(),
    Activation.IDENTITY: lambda x: x,
}


def _in_memory(weight: Weight) -> Weight:
    def read(part: Host | InFile, format: Format) -> Host:
        if not isinstance(part, InFile):
            return part
        data = os.pread(part.fd, math.prod(part.shape) * format.storage.itemsize, part.offset)
        return np.frombuffer(data, format.storage).reshape(part.shape)

    scaling, scales = weight.scaling, weight.encoding.scales
    if scaling and scales:
        scaling = scaling._replace(values=read(scaling.values, scales))
    return replace(weight, values=read(weight.values, weight.format), scaling=scaling)


class Dense(NamedTuple):
    values: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, *weights: Weight) -> "Dense":
        values = torch.tensor(np.concatenate([_in_memory(weight).widened() for weight in weights]))
        if all(weight.bias is None for weight in weights):
            return cls(values, None)
        biases = [np.zeros(one.shape[0], np.float32) if one.bias is None else one.bias for one in weights]
        return cls(values, torch.tensor(np.concatenate(biases)))

    def __call__(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return functional.linear(x.float(), self.values, self.bias)


class Table:
    reading_seconds = 0.0  # not measured

    def __init__(self, shape: ExpertShape) -> None:
        self.shape = shape
        self.experts: dict[int, Expert] = {}

    def put(self, index: int, expert: Expert) -> None:
        self.experts[index] = expert

    def drop(self, index: int) -> None:
        self.experts.pop(index, None)

    def warm_up(self) -> None:
        """There is nothing to compile."""

    def tally(self) -> Host:
        return np.zeros((self.shape.experts, 2), np.int64)


def normalize(x: Tensor, norm: Norm[Tensor]) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)


def rotate(heads: Tensor, batch: Batch[Tensor]) -> Tensor:
    half = batch.cos.shape[1]
    a, b, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    cos, sin = batch.cos[:, None], batch.sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


class ReferenceKernels:
    device, host_weights = "cpu", True

    def zeros(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width)

    def upload(self, values: Host) -> Tensor:
        return torch.tensor(values)

    def download(self, values: Tensor | Host) -> Host:
        return values if isinstance(values, np.ndarray) else values.numpy()

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))

    def matrix(self, weight: Weight, *below: Weight) -> Dense:
        return Dense.of(weight, *below)

    def embed(self, table: Dense, tokens: Tensor, scale: float) -> Tensor:
        return table.values[tokens] * scale

    def linear(
        self, x: Tensor, weight: Dense, norm: Norm[Tensor] | None = None, scale: float = 1.0
    ) -> Tensor:
        return weight(normalize(x, norm) if norm else x) * scale

    def linear_heads(self, x: Tensor, weight: Dense) -> Tensor:
        return torch.einsum("thi,hoi->tho", x.float(), weight.values.unflatten(0, (x.shape[1], -1)))

    def normalize(self, x: Tensor, norm: Norm[Tensor]) -> Tensor:
        return normalize(x.unflatten(1, (-1, len(norm.weight))), norm).flatten(1)

    def linear_add(self, hidden: Tensor, x: Tensor, weight: Dense, scale: float) -> None:
        hidden += weight(x) * scale

    def add(self, hidden: Tensor, y: Tensor, scale: float) -> None:
        hidden += y.float() * scale

    def kv_cache(self, shape: KVShape, weights: Format, blocks: int) -> KVCache[Tensor]:
        dtype = torch.float32 if weights is Format.FLOAT32 else torch.float16
        return KVCache(
            shape, torch.zeros(2, blocks, BLOCK_TOKENS, shape.kv_heads, shape.head_dim, dtype=dtype)
        )

    def attend(
        self,
        qkv: Tensor,
        cache: KVCache[Tensor],
        batch: Batch[Tensor],
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        shape = cache.shape
        heads = qkv.float().unflatten(1, (-1, shape.head_dim))
        q, k, v = heads.split([heads.shape[1] - 2 * shape.kv_heads, shape.kv_heads, shape.kv_heads], dim=1)
        q, new = rotate(q, batch), torch.stack([rotate(k, batch), v])
        largest = torch.finfo(cache.blocks.dtype).max
        out = torch.empty_like(q)
        for s, length in enumerate(batch.lengths.tolist()):
            start, end = batch.starts[s : s + 2].tolist()
            positions = torch.arange(length)
            blocks, offsets = batch.blocks[s, positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
            fresh = positions[length - (end - start) :]
            stored = new[:, start:end].clamp(-largest, largest).to(cache.blocks.dtype)
            cache.blocks[:, blocks[fresh], offsets[fresh]] = stored
            keys, values = (
                cache.blocks[:, blocks, offsets].float().repeat_interleave(q.shape[1] // shape.kv_heads, 2)
            )
            age = fresh[:, None] - positions
            scores = torch.einsum("qhd,khd->hqk", q[start:end], keys) * scale
            scores = scores.masked_fill((age < 0) | (age >= (shape.window or length)), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, end - start, 1)], -1)
            out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)
        return out.flatten(1)

    def gate(
        self,
        hidden: Tensor,
        weight: Dense,
        norm: Norm[Tensor] | None,
        top_k: int,
        scoring: Scoring[Tensor] = SOFTMAX,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = normalize(hidden, norm) if norm else hidden.float()
        logits = weight(x)
        scores = logits.sigmoid() if scoring.sigmoid else logits.softmax(1)
        ranked = (scores if scoring.sigmoid else logits) + (0 if scoring.bias is None else scoring.bias)
        ranked = ranked.masked_fill(ranked.isnan(), -torch.inf)
        if scoring.top_groups < scoring.groups:
            grouped = ranked.unflatten(1, (scoring.groups, -1))
            places = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True).argsort(1)
            ranked = grouped.masked_fill(places[..., None] >= scoring.top_groups, -torch.inf).flatten(1)
        ids = ranked.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        weights = scores.gather(1, ids)
        if scoring.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return (
            x,
            ids.int(),
            (weights * scoring.scale).masked_fill(logits.isnan().any(1, keepdim=True), torch.nan),
        )

    def split(
        self, x: Tensor, ids: Tensor, owners: Owners, workers: int, on_host: Collection[int] = ()
    ) -> tuple[list[Share[Tensor]], Tensor]:
        shares, slots, dealt = [], torch.full_like(ids, -1), 0
        chosen = torch.tensor(owners.of(ids.numpy()))
        for worker in range(workers):
            mine = (ids >= 0) & (chosen == worker)
            tokens, rows = mine.nonzero()[:, 0].unique(return_inverse=True)
            shares.append(Share(x[tokens].float(), torch.stack([rows.int(), ids[mine]]).numpy()))
            slots[mine] = torch.arange(dealt, dealt + len(rows), dtype=ids.dtype)
            dealt += len(rows)
        return shares, slots

    def expert_table(self, shape: ExpertShape, format: Format | Sequence[Encoding]) -> Table:
        return Table(shape)

    def experts(self, share: AnyShare[Tensor], table: ExpertTable, out: Host | None = None) -> Tensor:
        assert isinstance(table, Table)
        rows, ids = torch.as_tensor(share.pairs)
        activation = ACTIVATIONS[table.shape.activation]
        y = torch.zeros(len(ids), table.shape.output_size) if out is None else torch.from_numpy(out).zero_()
        for index in ids[ids >= 0].unique().tolist():
            gate, up, down = table.experts[index]
            x = share.x[rows[ids == index]]
            if gate and table.shape.clamp:
                limit, alpha = table.shape.clamp
                bounded = self.matrix(gate)(x).clamp(max=limit)
                intermediate = (
                    bounded * (alpha * bounded).sigmoid() * (self.matrix(up)(x).clamp(-limit, limit) + 1)
                )
            else:
                intermediate = (
                    activation(self.matrix(gate)(x)) * self.matrix(up)(x)
                    if gate
                    else activation(self.matrix(up)(x))
                )
            y[ids == index] = self.matrix(down)(intermediate)
        return y

    def combine(self, parts: Sequence[Tensor], slots: Tensor, weights: Tensor, width: int) -> Tensor:
        rows = torch.cat([*parts, torch.zeros(1, width)]).float()  # slot -1 reads the zeros
        return (rows[slots] * weights.masked_fill(slots < 0, 0)[..., None]).sum(1)

    def sample(self, logits: Tensor, rows: Sequence[Sampling]) -> list[int]:
        return [_draw(row.double(), how) for row, how in zip(logits, rows, strict=True)]

    def score(self, logits: Tensor, tokens: Sequence[int], count: int) -> Scores:
        logprobs = logits.float().log_softmax(1)
        best = logits.argsort(dim=1, descending=True, stable=True)[:, :count]
        chosen = logprobs[range(len(tokens)), list(tokens)]
        return Scores(chosen.numpy(), best.numpy(), logprobs.gather(1, best).numpy())


def _draw(logits: Tensor, how: Sampling) -> int:
    if not logits.max().isfinite():
        return -1
    if how.temperature == 0:
        return int(logits.argmax())
    kept = logits.argsort(descending=True, stable=True)[: how.top_k or None]
    scaled = (logits - logits.max()) / how.temperature
    kept = kept[scaled[kept].exp() >= how.min_p]
    mass = scaled[kept].softmax(0)
    enough = int((mass.cumsum(0) < how.top_p).sum()) + 1
    running = torch.zeros_like(logits).index_copy(0, kept[:enough], mass[:enough]).cumsum(0)
    return int((running <= how.draw * running[-1]).sum())
