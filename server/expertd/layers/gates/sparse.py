"""Gates that choose k experts a token. They use `topk`, as the libraries do, since padding makes ties."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from expertd.layers.gates.maths import GateWeights, places_in_queue
from expertd.layers.layer import BadRequest, LayerRequest, Routed, require_small
from expertd.layers.settings import Settings


def scatter(w: GateWeights, request: LayerRequest) -> Routed[Tensor]:
    assert request.expert_idxs is not None and request.expert_p is not None
    return _rows(w.upload(request.x), w.upload(request.expert_idxs), w.upload(request.expert_p))


def st_moe(w: GateWeights, request: LayerRequest) -> Routed[Tensor]:
    x = w.upload(request.x)
    return _rows(x, *st_choices(w, x, request.settings, _draws(w, request)))


def st_block(w: GateWeights, request: LayerRequest) -> Routed[Tensor]:
    x = _add_dense(w, "before", w.upload(request.x))
    normed = w.norm("norm", x)
    routed = _rows(normed, *st_choices(w, normed, request.settings, _draws(w, request)))
    return routed._replace(finish=lambda y: _add_dense(w, "after", x + y.view(x.shape)))


def st_choices(w: GateWeights, x: Tensor, settings: Settings, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `ids[B, N, k]` and weights. A later choice below its threshold is kept at random."""
    scores = (x @ w["gate"].T).softmax(-1)
    thresholds = w["thresholds"]
    tokens, experts = scores.shape[1:]
    if "threshold_eval" in settings:
        thresholds = torch.full_like(thresholds, settings["threshold_eval"])
    ids = scores.topk(len(thresholds)).indices
    weights = _soft_topk(scores, len(thresholds)) if settings["differentiable_topk"] else scores
    weights = weights.gather(-1, ids)
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-9)

    asked = draws < weights / thresholds.clamp(min=1e-9)
    asked[..., 0] = True
    ids = ids.where(asked, -1)
    capacity = max(4, min(tokens, int(tokens * settings["capacity_factor_eval"] / experts)))
    return ids.where(places_in_queue(ids, experts) < capacity, -1), _scores_or_ones(weights, settings)


def tutel(w: GateWeights, request: LayerRequest) -> Routed[Tensor]:
    """All of a request's tokens share the queues, as those of one call on one rank do."""
    x, settings = w.upload(request.x), request.settings
    rows = x.view(-1, x.shape[-1])
    scores = _tutel_logits(w, settings["gate_index"], rows).softmax(-1)
    ids = scores.topk(min(settings["top_k"], scores.shape[1])).indices
    weights = scores.gather(-1, ids)
    if capacity := _tutel_capacity(len(rows), scores.shape[1], ids.shape[1], settings):
        order = (
            weights[:, 0].argsort(descending=True, stable=True)
            if settings["batch_prioritized_routing"]
            else torch.arange(len(rows), device=x.device)
        )
        ids[order] = ids[order].where(places_in_queue(ids[order][None], scores.shape[1])[0] < capacity, -1)
    if settings["normalize_gate"] and ids.shape[1] > 1:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).eps)
    if settings["is_postscore"] or not settings["apply_scores"]:
        return _rows(x, ids, _scores_or_ones(weights, settings))

    # The weight scales an expert's input, so each choice is a row of its own.
    require_small(x.numel(), ids.shape[1])
    routed = _rows(weights[..., None] * rows[:, None], ids[..., None], torch.ones_like(weights)[..., None])
    return routed._replace(finish=lambda y: y.view(*x.shape[:-1], ids.shape[1], -1).sum(-2))


def _tutel_logits(w: GateWeights, gate: int, rows: Tensor) -> Tensor:
    if f"{gate}.gate" in w:
        return rows @ w[f"{gate}.gate"].T
    if f"{gate}.project" not in w:
        raise BadRequest(f"gate_index is {gate}, but this layer has no such gate")
    require_small(len(rows), len(w[f"{gate}.project"]))
    projected = functional.normalize(
        functional.linear(rows, w[f"{gate}.project"], w[f"{gate}.project_bias"]), dim=1
    )
    return (
        projected
        @ functional.normalize(w[f"{gate}.similarity"], dim=0)
        * w[f"{gate}.temperature"].exp().clamp(max=100)
    )


def _tutel_capacity(tokens: int, experts: int, choices: int, settings: Settings) -> int | None:
    """Returns None if dropless. A negative factor only adds a bound at the peak load."""
    if not (factor := abs(settings["capacity_factor"])):
        return None
    if not (capacity := choices * int(factor * -(-tokens // experts))):
        raise BadRequest(
            f"{tokens} tokens are too few for capacity_factor {factor:g}: every expert's capacity is 0"
        )
    step = settings["ranks_per_expert"] * settings["a2a_ffn_overlap_degree"]
    return min(int(capacity + -capacity % step), tokens)


def _rows(x: Tensor, ids: Tensor, weights: Tensor) -> Routed[Tensor]:
    def flat(values: Tensor) -> Tensor:
        return values.reshape(-1, values.shape[-1])

    return Routed(flat(x), flat(ids).int(), flat(weights), lambda y: y.view(*x.shape[:-1], -1))


def _scores_or_ones(weights: Tensor, settings: Settings) -> Tensor:
    return weights if settings["apply_scores"] else torch.ones_like(weights)


def _draws(w: GateWeights, request: LayerRequest) -> Tensor:
    """Draws random numbers on the host, so that a seed gives the same ones on any device."""
    shape = *request.x.shape[:-1], len(w["thresholds"])
    return w.upload(np.random.default_rng(request.settings["seed"] % 2**64).random(shape, np.float32))


def _soft_topk(scores: Tensor, choices: int) -> Tensor:
    """Coordinate descent towards a soft top-k."""
    b = -scores
    mass = math.log(min(9 * choices / 8, scores.shape[-1]))
    for _ in range(20):
        a = 0.1 * (mass - ((scores + b) / 0.1).logsumexp(-1, keepdim=True))
        b = -(scores + a).relu()
    return ((scores + a + b) / 0.1).exp()


def _add_dense(w: GateWeights, name: str, x: Tensor) -> Tensor:
    if f"{name}.in" not in w:
        return x
    require_small(x.numel() // x.shape[-1], len(w[f"{name}.in"]))
    normed = w.norm(f"{name}.norm", x)
    up, gate = functional.linear(normed, w[f"{name}.in"], w[f"{name}.in_bias"]).chunk(2, -1)
    hidden = up * functional.gelu(gate) * w.tensors.get(f"{name}.gain", 1)
    return x + functional.linear(hidden, w[f"{name}.out"], w[f"{name}.out_bias"])
