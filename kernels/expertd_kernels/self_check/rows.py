"""Probes for the kernels that treat each row on its own. Each takes a recorded call's arguments."""

import math
from typing import Any

import torch
from torch import Tensor

from expertd_kernels.reference import Dense
from expertd_kernels.self_check.bench import POOL, Bench, BothSides
from expertd_kernels.self_check.tolerance import rounding_of
from expertd_kernels.weights import Weight

_NUDGES = 16  # a near tie survives each with a chance of a half


def _laid_out(bench: Bench, values: Tensor, like: Tensor) -> BothSides:
    """On the device, with the strides of the model's own view if those leave room for more rows."""
    target = torch.empty(values.shape, dtype=like.dtype, device=bench.kernels.device)
    if like.stride(0) >= max(*like.stride(), like[0].numel()):
        target = target.new_empty_strided(values.shape, like.stride())
    return BothSides(target.copy_(values), values)


def by_rows(bench: Bench, arguments: dict[str, Any]) -> None:
    inputs = {name: like for name, like in arguments.items() if isinstance(like, Tensor) and like.is_meta}
    pool = {name: bench.rows(*like.shape[1:]).to(like.dtype) for name, like in inputs.items()}
    formats = [format for one in arguments.values() if isinstance(one, BothSides) for format in one.formats]

    def run(rows: Tensor) -> Any:
        batch = {name: _laid_out(bench, pool[name][rows], like) for name, like in inputs.items()}
        return bench.actual(arguments | batch)

    bench.compare_batches(run, bench.expected(arguments | pool), rounding_of(formats))


def embed(bench: Bench, arguments: dict[str, Any]) -> None:
    table: BothSides = arguments["table"]
    tokens, values = [], []
    for own, dense in table.reference.pieces():
        places = torch.linspace(0, len(own) - 1, POOL).long()
        tokens.append(own[places].int())
        values.append(bench.reference.embed(dense, places, arguments["scale"]))
    pool = torch.cat(tokens)
    bench.compare_batches(
        lambda rows: bench.actual(arguments | {"tokens": pool[rows]}), torch.cat(values), rounding_of()
    )


def gate(bench: Bench, arguments: dict[str, Any]) -> None:
    """A real gate's sigmoids may saturate and tie, so the matrix is random. Near ties are left out."""
    (format,), (experts, width) = arguments["weight"].formats, arguments["weight"].reference.shape
    bias = bench.floats(experts).numpy() if arguments["weight"].reference.has_bias else None
    weight = Weight(format.narrow((bench.floats(experts, width) / math.sqrt(width)).numpy()), format, bias)
    matrix = BothSides(bench.kernels.matrix(weight), Dense.of(weight))
    arguments = arguments | {"hidden": bench.rows(width), "weight": matrix}
    x, ids, weights = bench.expected(arguments)
    typical = float(weights.mean())  # so that they count for as much as `x`

    scoring, clear = arguments["scoring"], torch.ones(POOL, dtype=torch.bool)
    for _ in range(_NUDGES):
        nudged = 4 * rounding_of() * bench.floats(experts) + (0 if scoring.bias is None else scoring.bias)
        clear &= (bench.expected(arguments | {"scoring": scoring._replace(bias=nudged)})[1] == ids).all(1)

    def run(rows: Tensor) -> Tensor:
        own_x, own_ids, own_weights = bench.actual(arguments | {"hidden": arguments["hidden"][clear][rows]})
        bench.compare_exactly(own_ids, ids[clear][rows], "chosen experts")
        return torch.cat([own_x, own_weights / typical], 1)

    if clear.any():
        bench.compare_batches(run, torch.cat([x, weights / typical], 1)[clear], rounding_of())
