"""Checks of a worker's experts, and of the router's kernels on either side of them."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expertd_kernels.interface import Expert, ExpertShape, Owners, Share, WeightedShare
from expertd_kernels.on_device import PairMask, RowFrame, frame_parts
from expertd_kernels.reference import Table
from expertd_kernels.self_check.bench import POOL, Bench, BothSides
from expertd_kernels.self_check.host_weights import describe_weights
from expertd_kernels.self_check.tolerance import rounding_of
from expertd_kernels.weights import PLAIN, Format

_ROWS, _WORKERS = 5, 3  # of an exchange


def describe_experts(shape: ExpertShape, expert: Expert) -> str:
    weights = describe_weights(list(filter(None, expert)))
    return f"{shape.experts} experts of {weights}, with {shape.clamp or shape.activation}"


def reference_table(shape: ExpertShape, experts: Mapping[int, Expert]) -> Table:
    table = Table(shape)
    table.experts.update(experts)
    return table


def _pairs(rows: int, ids: Tensor) -> Tensor:
    """Each row with each id."""
    return torch.cartesian_prod(torch.arange(rows, dtype=torch.int32), ids).T.contiguous()


def check_experts(bench: Bench, shape: ExpertShape, experts: Mapping[int, Expert], top_k: int) -> None:
    """`experts` are a few of a layer's, by their ids. They get a table of their own, with its own tally."""
    first, ids = next(iter(experts.values())), torch.tensor(list(experts), dtype=torch.int32)
    encodings = [(matrix or first.up).encoding for matrix in first]
    table = bench.kernels.expert_table(shape, encodings)
    for index, expert in experts.items():
        table.put(index, expert)
    table.flush()
    x, rounding = bench.floats(POOL, shape.hidden_size), rounding_of(one.format for one in encodings)
    share = Share(x, _pairs(POOL, ids).numpy())
    expected = bench.reference.experts(share, reference_table(shape, experts)).view(POOL, -1)

    def by_pairs(rows: Tensor) -> Tensor:
        """The last pair is a dropped one."""
        pairs = np.column_stack([_pairs(len(rows), ids).numpy(), np.array([0, -1], np.int32)])
        y: Tensor = bench.actual({"share": Share(x[rows], pairs), "table": table})
        bench.compare_exactly(y[-1:], torch.zeros(1, shape.output_size), "zeros")
        return y[:-1].view(len(rows), -1)

    def by_mask(format: Format, rows: Tensor) -> Tensor:
        """Each row chooses the owned experts and some others. The last is padding, if there are several."""
        owned = torch.isin(torch.arange(shape.experts), ids)
        chosen = (bench.gains(len(rows), shape.experts) + owned).topk(max(top_k, len(ids))).indices.int()
        mask = PairMask(owned.int(), torch.tensor([max(len(rows) - 1, 1)], dtype=torch.int32))
        call = {"x": x[rows].to(getattr(torch, format)), "ids": chosen, "mask": mask, "table": table}
        y: Tensor = bench.actual(call).sum(2)
        kept = owned[chosen] & (torch.arange(len(rows))[:, None] < mask.rows)
        bench.compare_exactly(y.ne(0).any(2).cpu() & ~kept, torch.zeros_like(kept), "masked pairs")
        places = (chosen[:, :, None] == ids).int().argmax(1).to(y.device)
        y = y[torch.arange(len(rows), device=y.device)[:, None], places].flatten(1)
        y[int(mask.rows) :] = expected[rows[int(mask.rows) :]].to(y.device)
        return y

    def check(name: str, format: Format, run: Callable[[Tensor], Tensor], pairs: int) -> None:
        probe = partial(bench.compare_batches, run, expected, rounding, pairs * shape.output_size)
        bench.check(name, f"{format} rows, {describe_experts(shape, first)}", probe)

    check("experts", Format.FLOAT32, by_pairs, len(ids))
    # Rows from another GPU come in the table's own format.
    for format in Format.FLOAT32, bench.kernels.row_format(table):
        check("owned_experts", format, partial(by_mask, format), 2 * top_k)


def check_exchange(bench: Bench, shape: ExpertShape, top_k: int) -> None:
    """The kernels that send a layer's rows to its workers, and that weight their replies."""
    description = f"rows of {shape.hidden_size} for {top_k} of {shape.experts} experts, in float32"
    probes = {"split": _split, "deal": _deal, "combine": _combine, "pack": _pack, "sum_experts": _sum}
    for name, probe in probes.items():
        bench.check(name, description, partial(probe, bench, shape, top_k))


def _split(bench: Bench, shape: ExpertShape, top_k: int) -> None:
    """Each slot must lead to its token's row and its expert, at that expert's worker."""

    def followed(shares: list[Share[Tensor]], slots: Tensor) -> Tensor:
        labelled = []
        for worker, share in enumerate(shares):
            rows, experts = torch.as_tensor(share.pairs).cpu()
            labels = torch.stack([experts, torch.full_like(experts, worker)], 1)
            labelled.append(torch.cat([share.x.cpu()[rows], labels], 1))
        return torch.cat([*labelled, torch.zeros(1, shape.hidden_size + 2)])[slots.cpu()]

    for call in _routed_rows(bench, shape, top_k):
        bench.compare_exactly(followed(*bench.actual(call)), followed(*bench.expected(call)), "values")


def _deal(bench: Bench, shape: ExpertShape, top_k: int) -> None:
    """Each worker must get its pairs in order, each with its row, expert, token and weight."""

    def listed(shares: list[WeightedShare[Tensor]]) -> Tensor:
        labelled = []
        for worker, (x, (rows, experts), tokens, weights) in enumerate(shares):
            labels = np.column_stack([np.full_like(experts, worker), experts, tokens, weights])
            labelled.append(torch.cat([x.cpu()[rows], torch.from_numpy(labels).float()], 1))
        return torch.cat(labelled)

    for call in _routed_rows(bench, shape, top_k):
        call["weights"] = bench.gains(_ROWS, top_k)
        bench.compare_exactly(listed(bench.actual(call)), listed(bench.expected(call)), "values")


def _routed_rows(bench: Bench, shape: ExpertShape, top_k: int) -> Iterator[dict[str, Any]]:
    """For one worker and for several. One pair is a dropped one."""
    x, ids = bench.floats(_ROWS, shape.hidden_size), bench.integers(shape.experts, _ROWS, top_k)
    ids[1, 0] = -1
    for workers in (1, _WORKERS):
        owners = Owners(bench.integers(workers, shape.experts).numpy())
        yield {"x": x, "ids": ids, "owners": owners, "workers": workers}


def _combine(bench: Bench, shape: ExpertShape, top_k: int) -> None:
    parts = [bench.floats(top_k, shape.output_size) for _ in range(_WORKERS)]
    slots, weights = bench.integers(_WORKERS * top_k, _ROWS, top_k), bench.gains(_ROWS, top_k)
    slots[1, 0] = -1
    call = {"parts": parts, "slots": slots, "weights": weights, "width": shape.output_size}
    bench.compare([bench.actual(call)], [bench.expected(call)], rounding_of())


def _pack(bench: Bench, shape: ExpertShape, top_k: int) -> None:
    x, weights = bench.floats(_ROWS, shape.hidden_size), bench.gains(_ROWS, top_k)
    call = {"x": x, "ids": bench.integers(shape.experts, _ROWS, top_k), "weights": weights}
    for format in PLAIN:
        sizes = _ROWS, shape.hidden_size, top_k, format
        actual = bench.kernels.frame(bench.kernels.zeros(1, sum(frame_parts(*sizes))), *sizes)
        expected = RowFrame(*(torch.empty_like(part, device="cpu") for part in actual))
        framed: dict[str, Any] = call | {"frame": BothSides(actual, expected)}
        bench.actual(framed)
        bench.expected(framed)
        for own, wanted in zip(actual[1:], expected[1:], strict=True):
            bench.compare_exactly(own, wanted, f"values of a {format} frame")


def _sum(bench: Bench, shape: ExpertShape, top_k: int) -> None:
    """With the router's own worker alone, with others alone, and with both."""
    width, weights = shape.output_size, bench.gains(_ROWS, top_k)
    sums, into = bench.floats(_WORKERS, _ROWS, width), bench.floats(_ROWS, width)
    whole, in_parts = (bench.floats(_ROWS, top_k, parts, width) for parts in (1, 2))
    calls = [
        {"outputs": outputs, "weights": weights, "sums": others, "into": target, "scale": 0.7}
        for outputs, others, target in [(whole, None, into), (None, sums, into), (in_parts, sums, None)]
    ]
    bench.compare(list(map(bench.actual, calls)), list(map(bench.expected, calls)), rounding_of())
