"""Soft MoE: each slot is a mixture of a sequence's tokens, and each output a mixture of the slots."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from expertd.layers.gates.maths import GateWeights
from expertd.layers.layer import BadRequest, LayerRequest, Routed, require_small

_LOWEST = torch.finfo(torch.float32).min  # minus infinity would give a masked token NaN


def soft_moe(w: GateWeights, request: LayerRequest) -> Routed[Tensor]:
    x, mask, restore = _sequences(w, request)
    experts, count, width = w["slots"].shape
    require_small(len(x), experts * count, max(x.shape[1], width))
    x = w.norm("norm", x)
    logits = x @ w.norm("slot_norm", w["slots"]).flatten(0, 1).T
    if mask is not None:
        logits.masked_fill_(~mask[..., None], _LOWEST)
    return _through_slots(x, logits, experts, lambda y: y, restore)


def dynamic_soft_moe(w: GateWeights, request: LayerRequest) -> Routed[Tensor]:
    """Each run of E tokens makes one slot for every expert."""
    x, mask, restore = _sequences(w, request)
    batch, tokens, width = x.shape
    experts = len(w["to_slots"]) // width
    padding = -tokens % experts
    require_small(batch, tokens + padding, max(tokens + padding, width))
    real = functional.pad(x.new_ones(batch, tokens, dtype=torch.bool) if mask is None else mask, (0, padding))
    x = functional.pad(w.norm("norm", x), (0, 0, 0, padding))

    counts = real.view(batch, -1, experts).sum(2)
    means = (x * real[..., None]).view(batch, -1, experts, width).sum(2) / counts.clamp(min=1)[..., None]
    slots = w.norm("slot_norm", (means @ w["to_slots"].T).view(batch, -1, experts, width))
    logits = x @ slots.transpose(1, 2).flatten(1, 2).mT
    logits.masked_fill_(~real[..., None] | (counts == 0).repeat(1, experts)[:, None], _LOWEST)
    return _through_slots(x, logits, experts, lambda y: y, lambda y: restore(y[:, :tokens]))


def v_moe(w: GateWeights, request: LayerRequest) -> Routed[Tensor]:
    """It normalises for the logits only, and rounds what it mixes to bfloat16 even in a float32 model."""
    x = w.upload(request.x)
    size = request.settings["group_size"]
    experts, count, width = w["slots"].shape
    if (tokens := x.numel() // width) % size:
        raise BadRequest(f"the input's {tokens} tokens are not a multiple of group_size, {size}")
    require_small(tokens // size, experts * count, max(size, width))

    def unit(values: Tensor) -> Tensor:
        return values * torch.rsqrt(values.square().sum(-1, keepdim=True) + 1e-6)

    def rounded(values: Tensor) -> Tensor:
        return values.bfloat16().float()

    groups = x.view(-1, size, width)
    logits = w["scale"] * (unit(groups) @ unit(w["slots"]).flatten(0, 1).T)
    return _through_slots(rounded(groups), logits, experts, rounded, lambda y: y.view(x.shape))


def _through_slots(
    x: Tensor,
    logits: Tensor,
    experts: int,
    returned: Callable[[Tensor], Tensor],
    restore: Callable[[Tensor], Tensor],
) -> Routed[Tensor]:
    """`x[B, N, D]` and `logits[B, N, E * S]`. A slot is a row with a fixed expert."""
    batch, _, slots = logits.shape
    rows = (logits.softmax(1).mT @ x).flatten(0, 1)
    ids = torch.arange(experts, dtype=torch.int32, device=x.device)
    ids = ids.repeat_interleave(slots // experts).repeat(batch)

    def finish(y: Tensor) -> Tensor:
        return restore(logits.softmax(2) @ returned(y).view(batch, slots, -1))

    return Routed(rows, ids[:, None], rows.new_ones(len(rows), 1), finish, logits.numel())


def _sequences(
    w: GateWeights, request: LayerRequest
) -> tuple[Tensor, Tensor | None, Callable[[Tensor], Tensor]]:
    """An image `[B, D, height, width]` is a sequence of pixels, and `[B, D]` is B sequences of one token."""
    x, mask = w.upload(request.x), None if request.mask is None else w.upload(request.mask)
    if x.ndim == 4:
        return x.flatten(2).mT, mask, lambda y: y.mT.reshape(x.shape)
    return x.view(len(x), -1, x.shape[-1]), mask, lambda y: y.reshape(x.shape)
