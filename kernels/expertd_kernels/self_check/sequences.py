"""Probes for the kernels that keep state. Each side has its own, which a later step reads."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from expertd_kernels.interface import BLOCK_TOKENS, Batch, KVCache, Selection, SlotBatch
from expertd_kernels.self_check.bench import Bench
from expertd_kernels.self_check.tolerance import rounding_of
from expertd_kernels.weights import Format

_PROMPT_BLOCKS = 4  # that the first step fills. A long context is these again and again.
_LONG, _LONGEST = 528, 4128  # the contexts at which a decode is split, and at most
_MOST_SEQUENCES = 40
_BLOCKS = _PROMPT_BLOCKS + 1 + _MOST_SEQUENCES


def _ints(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _batches(bench: Bench, like: Batch[Tensor], reach: int) -> Iterator[Batch[Tensor]]:
    """Prefills, a mixed step, and decodes. A long context has more than the `reach` that a row may see."""
    long = min(max(_LONG, reach + 2 * BLOCK_TOKENS), _LONGEST) // BLOCK_TOKENS
    many = min(max(bench.sweep.sizes), _MOST_SEQUENCES)
    prompt = _PROMPT_BLOCKS * BLOCK_TOKENS + 3
    # Each sequence has so many whole blocks behind it, and so many new tokens.
    for step in [
        [(0, prompt), (0, 2)],
        [(long, 5), (1, 1)],
        [(1 + n % 3, 1) for n in range(many)],
        [(long, 1)],
    ]:
        fresh, tables = itertools.count(0 if step[0] == (0, prompt) else _PROMPT_BLOCKS), []
        for past, new in step:
            own = itertools.islice(fresh, -(-new // BLOCK_TOKENS))
            tables.append(_ints([*bench.integers(_PROMPT_BLOCKS, past).tolist(), *own]))
        starts = _ints([0, *itertools.accumulate(new for _, new in step)])
        lengths = _ints([past * BLOCK_TOKENS + new for past, new in step])
        angles = 3 * bench.floats(int(starts[-1]), like.cos.shape[1])
        blocks = torch.nn.utils.rnn.pad_sequence(tables, batch_first=True)
        yield Batch(starts, lengths, blocks, angles.cos(), angles.sin())


def _selection(bench: Bench, batch: Batch[Tensor], group_tokens: int) -> Selection[Tensor]:
    """Half of the groups, and each row's own."""
    rows = torch.arange(len(batch.cos))
    positions = rows + (batch.lengths - batch.starts[1:]).repeat_interleave(batch.starts.diff())
    visible = bench.floats(len(rows), batch.blocks.shape[1] * BLOCK_TOKENS // group_tokens) > 0
    visible[rows, positions // group_tokens] = True
    return Selection(visible, group_tokens)


def attend(bench: Bench, arguments: dict[str, Any]) -> None:
    """Scores stay near 1, since the softmax magnifies the rounding of larger ones."""
    like: KVCache[Tensor] = arguments["cache"]
    format = Format.FLOAT32 if like.blocks.dtype is torch.float32 else Format.FLOAT16
    cache = bench.twin(lambda kernels: kernels.kv_cache(like.shape, format, _BLOCKS))
    arguments = arguments | {"cache": cache, "scale": like.shape.head_dim**-0.5}
    steps = []
    for batch in _batches(bench, arguments["batch"], like.shape.window or 0):
        qkv, selection = bench.floats(len(batch.cos), arguments["qkv"].shape[1]), arguments["selection"]
        selection = selection and _selection(bench, batch, selection.group_tokens)
        steps.append(arguments | {"qkv": qkv, "batch": batch, "selection": selection})
    bench.compare(list(map(bench.actual, steps)), list(map(bench.expected, steps)), rounding_of([format]))


def select(bench: Bench, arguments: dict[str, Any]) -> None:
    """Small integers make the scores exact, so that there are no near ties."""
    cache = bench.twin(lambda kernels: kernels.state(_BLOCKS, arguments["cache"].shape[1]))
    for batch in _batches(bench, arguments["batch"], 3 * arguments["count"] * arguments["group_tokens"] // 2):
        inputs = {
            name: bench.integers(7, len(batch.cos), arguments[name].shape[1]) - 3.0
            for name in ("queries", "keys")
        }
        step = arguments | inputs | {"cache": cache, "batch": batch}
        bench.compare_exactly(bench.actual(step).visible, bench.expected(step).visible, "choices of a group")


def recur(bench: Bench, arguments: dict[str, Any]) -> None:
    """Two prefills, and then decodes from the ends of both and from the middle of one."""
    if scan := arguments.get("scan"):
        arguments = arguments | {"scan": scan._replace(rates=-scan.rates / 8)}
    state = bench.twin(lambda kernels: kernels.state(6, arguments["state"].shape[1]))
    inputs = {name: arguments[name].shape[1] for name in ("x", "steps") if name in arguments}
    prefills = [0, 9, 11], [-1, -1], [-1, -1, -1, -1, 0, -1, -1, -1, 1, -1, 2]
    steps = []
    for starts, sources, targets in [prefills, ([0, 1, 2, 3], [2, 0, 1], [3, 4, 5])]:
        rows = {name: bench.floats(len(targets), width) for name, width in inputs.items()}
        slots = SlotBatch(_ints(starts), _ints(sources), _ints(targets))
        steps.append(arguments | rows | {"state": state, "slots": slots})
    bench.compare(list(map(bench.actual, steps)), list(map(bench.expected, steps)), rounding_of())
