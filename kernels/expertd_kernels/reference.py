"""The kernels in plain PyTorch: slow and obvious. Tests compare every fast kernel with these."""

import itertools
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
    AnyClamp,
    AnyShare,
    Batch,
    Clamp,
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
    Softcap,
    SwigluClamp,
    WeightedShare,
    every_row_pairs,
)
from expertd_kernels.on_device import PairMask, RowFrame
from expertd_kernels.weights import Encoding, Format, Host, InFile, Weight

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.RELU: functional.relu,
    Activation.RELU2: lambda x: functional.relu(x).square(),
    Activation.IDENTITY: lambda x: x,
    Activation.SIGMOID: torch.sigmoid,
    Activation.TANH: torch.tanh,
}


def apply_gate(gate: Tensor, up: Tensor, activation: Activation, clamp: AnyClamp | None) -> Tensor:
    match clamp:
        case Clamp(limit, alpha):
            gate = gate.clamp(max=limit)
            return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
        case Softcap(gate_cap, up_cap):
            return gate_cap * (gate / gate_cap).tanh() * gate.sigmoid() * up_cap * (up / up_cap).tanh()
        case SwigluClamp(limit):
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](gate) * up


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

    def flush(self) -> None:
        """There is no device to tell."""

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


def _rows_of_each(starts: Tensor) -> list[range]:
    return [range(start, end) for start, end in itertools.pairwise(starts.tolist())]


def _scan_inputs(x: Tensor, scan: Scan[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Each head's queries, keys and values, `[T, heads, size]`."""
    heads, key_heads, key_dim, value_dim, delta, tiled = scan.shape
    keys, values = key_heads * key_dim, heads * value_dim
    q, k, v = x.split([keys, keys, values], 1) if delta else x.split([values, keys, keys], 1)[::-1]
    own = torch.arange(heads) % key_heads if tiled else torch.arange(heads) // (heads // key_heads)
    q, k = (part.unflatten(1, (key_heads, key_dim))[:, own] for part in (q, k))
    if delta:
        q, k = (part * (part.square().sum(2, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
        q = q * key_dim**-0.5
    return q, k, v.unflatten(1, (heads, value_dim))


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

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        return ACTIVATIONS[activation](x.float()) * (1 if times is None else times.float())

    def state(self, count: int, size: int) -> Tensor:
        return torch.full((count, size), torch.nan)

    def convolve(
        self, x: Tensor, convolution: Convolution[Tensor], state: Tensor, slots: SlotBatch[Tensor]
    ) -> Tensor:
        weight, bias, dilation, activation = convolution
        history, out = ((len(weight) - 1) * dilation, x.shape[1]), torch.empty(x.shape)
        for rows, source in zip(_rows_of_each(slots.starts), slots.sources.tolist(), strict=True):
            past = state[source].view(history) if source >= 0 else torch.zeros(history)
            for row in rows:
                inputs = torch.cat([past, x[row, None].float()])
                out[row], past = (inputs[::dilation] * weight).sum(0), inputs[1:]
                if (target := slots.targets[row]) >= 0:
                    state[target] = past.flatten()
        return ACTIVATIONS[activation](out if bias is None else out + bias)

    def scan(
        self, x: Tensor, steps: Tensor, scan: Scan[Tensor], state: Tensor, slots: SlotBatch[Tensor]
    ) -> Tensor:
        q, k, v = _scan_inputs(x.float(), scan)
        heads, sizes = scan.shape.heads, (*k.shape[1:], v.shape[2])
        dt = functional.softplus(steps[:, -heads:].float() + scan.step_bias)
        out = torch.empty(v.shape)
        for rows, source in zip(_rows_of_each(slots.starts), slots.sources.tolist(), strict=True):
            memory = state[source, : math.prod(sizes)].view(sizes) if source >= 0 else torch.zeros(sizes)
            for row in rows:
                memory = memory * (scan.rates * dt[row]).exp()[:, None, None]
                if scan.shape.delta:
                    recalled = torch.einsum("hk,hkv->hv", k[row], memory)
                    written = steps[row, :heads, None].float().sigmoid() * (v[row] - recalled)
                else:
                    written = dt[row, :, None] * v[row]
                memory = memory + torch.einsum("hk,hv->hkv", k[row], written)
                out[row] = torch.einsum("hk,hkv->hv", q[row], memory)
                if (target := slots.targets[row]) >= 0:
                    state[target, : memory.numel()] = memory.flatten()
        return (out if scan.skip is None else out + scan.skip[:, None] * v).flatten(1)

    def select(
        self,
        queries: Tensor,
        keys: Tensor,
        cache: Tensor,
        batch: Batch[Tensor],
        group_tokens: int,
        count: int,
    ) -> Selection[Tensor]:
        in_block, size = BLOCK_TOKENS // group_tokens, keys.shape[1]
        stored = cache.view(-1, in_block, size)
        groups = torch.arange(batch.blocks.shape[1] * in_block)
        visible = torch.zeros(len(keys), len(groups), dtype=torch.bool)
        for s, rows in enumerate(_rows_of_each(batch.starts)):
            blocks, offsets = batch.blocks[s, groups // in_block], groups % in_block
            for row in rows:
                whole, rest = divmod(int(batch.lengths[s]) - (rows[-1] - row), group_tokens)
                if rest:
                    visible[row, whole] = True
                else:
                    stored[blocks[whole - 1], offsets[whole - 1]] = keys[row].float()
                products = queries[row].float().reshape(-1, size) @ stored[blocks[:whole], offsets[:whole]].T
                visible[row, products.relu().sum(0).argsort(descending=True, stable=True)[:count]] = True
        return Selection(visible, group_tokens)

    def kv_cache(self, shape: KVShape, weights: Format, blocks: int) -> KVCache[Tensor]:
        dtype = torch.float32 if weights is Format.FLOAT32 else torch.float16
        halves = 1 if shape.latent_dim else 2
        return KVCache(
            shape, torch.zeros(halves, blocks, BLOCK_TOKENS, shape.kv_heads, shape.head_dim, dtype=dtype)
        )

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
        shape = cache.shape
        if norms:
            qkv = qkv.to(torch.float32, copy=True)
            norms.apply(self, qkv, shape)
        heads = qkv.float().unflatten(1, (-1, shape.head_dim))
        cached = [shape.kv_heads] * len(cache.blocks)
        q, k, *v = heads.split([heads.shape[1] - sum(cached), *cached], dim=1)
        q, new = rotate(q, batch), torch.stack([rotate(k, batch), *v])
        largest = torch.finfo(cache.blocks.dtype).max
        out = torch.empty_like(q)
        for s, length in enumerate(batch.lengths.tolist()):
            start, end = batch.starts[s : s + 2].tolist()
            positions = torch.arange(length)
            blocks, offsets = batch.blocks[s, positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
            fresh = positions[length - (end - start) :]
            stored = new[:, start:end].clamp(-largest, largest).to(cache.blocks.dtype)
            cache.blocks[:, blocks[fresh], offsets[fresh]] = stored
            oldest = max(int(fresh[0]) + 1 - (shape.window or length), 0) if len(fresh) else 0
            positions, seen = positions[oldest:], cache.blocks[:, blocks[oldest:], offsets[oldest:]]
            keys, values = seen[[0, -1]].float().repeat_interleave(q.shape[1] // shape.kv_heads, 2)
            age = fresh[:, None] - positions
            scores = torch.einsum("qhd,khd->hqk", q[start:end], keys) * scale
            scores = scores.masked_fill((age < 0) | (age >= (shape.window or length)), -torch.inf)
            if selection:
                visible = selection.visible[start:end, positions // selection.group_tokens]
                scores = scores.masked_fill(~visible, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, end - start, 1)], -1)
            out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(values)], values)
        return out[..., -shape.latent_dim :].flatten(1)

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

    def deal(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        owners: Owners,
        workers: int,
        on_host: Collection[int] = (),
    ) -> list[WeightedShare[Tensor]]:
        shares, chosen = self.split(x, ids, owners, workers)[0], torch.tensor(owners.of(ids.numpy()))
        masks = [(ids >= 0) & (chosen == worker) for worker in range(workers)]
        return [
            WeightedShare(*share, mine.nonzero()[:, 0].int().numpy(), weights[mine].float().numpy())
            for share, mine in zip(shares, masks, strict=True)
        ]

    def expert_table(self, shape: ExpertShape, format: Format | Sequence[Encoding]) -> Table:
        return Table(shape)

    def experts(self, share: AnyShare[Tensor], table: ExpertTable, out: Host | None = None) -> Tensor:
        assert isinstance(table, Table)
        rows, ids = torch.as_tensor(share.pairs)
        activation, clamp = table.shape.activation, table.shape.clamp
        y = torch.zeros(len(ids), table.shape.output_size) if out is None else torch.from_numpy(out).zero_()
        for index in ids[ids >= 0].unique().tolist():
            gate, up, down = table.experts[index]
            x = share.x[rows[ids == index]]
            if gate:
                intermediate = apply_gate(self.matrix(gate)(x), self.matrix(up)(x), activation, clamp)
            else:
                intermediate = ACTIVATIONS[activation](self.matrix(up)(x))
            y[ids == index] = self.matrix(down)(intermediate)
        return y

    def dense_expert(self, x: Tensor, table: ExpertTable) -> Tensor:
        return self.experts(Share(x, every_row_pairs(len(x))), table)

    def pack(self, x: Tensor, ids: Tensor, weights: Tensor, frame: RowFrame[Tensor]) -> None:
        frame.x[:], frame.ids[:], frame.weights[:] = x, ids, weights

    def owned_experts(self, x: Tensor, ids: Tensor, mask: PairMask[Tensor], table: ExpertTable) -> Tensor:
        rows = torch.arange(len(x), dtype=ids.dtype)[:, None].expand_as(ids)
        kept = torch.isin(ids, mask.owned.nonzero()) & (rows < mask.rows)
        pairs = torch.stack([rows, ids.masked_fill(~kept, -1)]).flatten(1)
        return self.experts(Share(x, pairs.numpy()), table).view(*ids.shape, 1, table.shape.output_size)

    def sum_experts(
        self,
        outputs: Tensor | None,
        weights: Tensor,
        sums: Tensor | None,
        into: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        own = [] if outputs is None else [(outputs.sum(2) * weights[..., None]).sum(1)]
        y = torch.stack([*own, *([] if sums is None else sums)]).sum(0) * scale
        return y if into is None else into.add_(y)

    def combine(self, parts: Sequence[Tensor], slots: Tensor, weights: Tensor, width: int) -> Tensor:
        rows = torch.cat([*parts, torch.zeros(1, width)]).float()  # slot -1 reads the zeros
        return (rows[slots] * weights.masked_fill(slots < 0, 0)[..., None]).sum(1)

    def sample(self, logits: Tensor, rows: Sequence[Sampling]) -> list[int]:
        return [_draw(row.double(), how) for row, how in zip(logits, rows, strict=True)]

    def draw(self, logits: Tensor, settings: Tensor) -> Tensor:
        rows = [Sampling(temperature, int(top_k), *rest) for temperature, top_k, *rest in settings.tolist()]
        return torch.tensor(self.sample(logits, rows), dtype=torch.int32)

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
