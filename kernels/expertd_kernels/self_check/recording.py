"""Learns which calls a model makes, by watching it load and run, and checks one of each kind."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from expertd_kernels.interface import Batch, Expert, ExpertTable, KVCache, Selection, SlotBatch
from expertd_kernels.self_check import rows, sequences
from expertd_kernels.self_check.bench import Bench, BothSides, mapped
from expertd_kernels.self_check.experts import describe_experts, reference_table
from expertd_kernels.self_check.host_weights import HostMatrix, describe_weights
from expertd_kernels.weights import Weight

_BY_ROWS = "linear", "linear_add", "linear_heads", "normalize", "add", "activate", "dense_expert"
_PROBES: dict[str, Callable[[Bench, dict[str, Any]], None]] = {
    **dict.fromkeys(_BY_ROWS, rows.by_rows),
    "embed": rows.embed,
    "gate": rows.gate,
    "attend": sequences.attend,
    "select": sequences.select,
    "convolve": sequences.recur,
    "scan": sequences.recur,
}


def _describe(value: Any) -> str:
    """All that sets one kind of call apart from another. The number of rows does not."""
    match value:
        case BothSides():
            return value.description
        case Tensor():
            return f"[{', '.join(map(str, value.shape if value.ndim == 1 else ('*', *value.shape[1:])))}]"
        case Batch():
            return f"{2 * value.cos.shape[1]} rotated"
        case KVCache():
            return f"{value.shape} in {str(value.blocks.dtype).removeprefix('torch.')}"
        case SlotBatch() | Selection():
            return "*"
        case float():
            return "1" if value == 1 else "*"
        case tuple() | list():
            return f"({', '.join(map(_describe, value))})"
    return str(value)


class Recording:
    """It replaces the kernels' methods only while it watches, so they cost nothing afterwards.

    The first matrix or table of a kind stands for the others, so only its weights are kept on the host.
    """

    def __init__(self, bench: Bench) -> None:
        self._bench, self._replaced = bench, contextlib.ExitStack()
        self._kinds: dict[str, BothSides] = {}
        self._twins: dict[int, BothSides] = {}  # by the id of each matrix and table
        self._alive: list[Any] = []  # so that no id is used twice
        self._calls: dict[tuple[str, str], dict[str, Any]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        kernels = self._bench.kernels
        with self._replaced:
            self._after(kernels, "matrix", self._note_matrix)
            self._after(kernels, "expert_table", self._note_table)
            for name in _PROBES:
                self._after(kernels, name, partial(self._note_call, name))
            yield

    def check(self) -> None:
        for (name, description), arguments in self._calls.items():
            self._bench.check(name, description, partial(self._probe, name, arguments))

    def _probe(self, name: str, arguments: dict[str, Any]) -> None:
        """Gains, rates and the like become values near 1. The model's own could magnify rounding."""

        def tame(value: Any) -> Any:
            return self._bench.gains(*value.shape) if isinstance(value, Tensor) else value

        def is_parameter(value: Any) -> bool:
            if isinstance(value, Tensor):
                return value.ndim == 1 and value.is_floating_point()
            return not isinstance(value, Batch | KVCache | Selection | SlotBatch)

        tamed = {key: mapped(tame, value) for key, value in arguments.items() if is_parameter(value)}
        _PROBES[name](self._bench, arguments | tamed)

    def _after(self, owner: Any, name: str, note: Callable[[Any, dict[str, Any]], None]) -> None:
        method = getattr(owner, name)
        signature = inspect.signature(method)

        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            bound = signature.bind(*arguments, **keywords)
            bound.apply_defaults()
            note(result, bound.arguments)
            return result

        setattr(owner, name, watched)
        self._replaced.callback(delattr, owner, name)

    def _note_matrix(self, matrix: Any, arguments: dict[str, Any]) -> None:
        weights = [arguments["weight"], *arguments["below"]]
        self._adopt(matrix, describe_weights(weights), weights, partial(HostMatrix, weights, sampled=True))

    def _note_table(self, table: ExpertTable, _: dict[str, Any]) -> None:
        def note_expert(_: None, arguments: dict[str, Any]) -> None:
            expert: Expert = arguments["expert"]
            twin = partial(reference_table, table.shape, {arguments["index"]: expert})
            self._adopt(table, describe_experts(table.shape, expert), list(filter(None, expert)), twin)

        self._after(table, "put", note_expert)

    def _adopt(self, bound: Any, kind: str, weights: Sequence[Weight], reference: Callable[[], Any]) -> None:
        if kind not in self._kinds:
            self._kinds[kind] = BothSides(
                bound, reference(), tuple(weight.format for weight in weights), kind
            )
        self._twins[id(bound)] = self._kinds[kind]
        self._alive.append(bound)

    def _note_call(self, name: str, _: Any, arguments: dict[str, Any]) -> None:
        """A tensor leaves only its layout, as one on the device `meta`."""

        def template(value: Any) -> Any:
            if isinstance(value, Tensor):
                return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            return self._twins.get(id(value), value)

        templates = mapped(template, dict(arguments))
        shown = {key: value for key, value in templates.items() if value is not None and key != "tokens"}
        description = ", ".join(f"{key}={_describe(value)}" for key, value in shown.items())
        self._calls.setdefault((name, description), templates)
