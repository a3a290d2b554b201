"""The ways in which a checkpoint arranges a layer's experts."""

from typing import NamedTuple, TypeAlias

from expertd.models.finder import Finder
from expertd.runtime.errors import ExpertdError
from expertd.weights.experts import ExpertLayer, ExpertRegions
from expertd.weights.regions import StoredMatrix
from expertd_kernels import ExpertShape


class Stacked(NamedTuple):
    """`gate_up[E, 2 * intermediate_size, D]`, gate rows first, and `down[E, D, intermediate_size]`."""

    gate_up: str
    down: str


class Interleaved(NamedTuple):
    """As `Stacked`, but gate and up rows alternate, each has a `_bias`, and plain ones are transposed."""

    gate_up: str
    down: str


class Separate(NamedTuple):
    """A stack `[E, out, in]` for each role. One named `.weight` may have a `.bias` beside it."""

    gate: str  # not used if the experts have none
    up: str
    down: str


class PerExpert(NamedTuple):
    """A tensor for each role of each expert. `{}` stands for its index."""

    gate: str
    up: str
    down: str


ExpertLayout: TypeAlias = Stacked | Interleaved | Separate | PerExpert


def per_expert(module: str, roles: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> PerExpert:
    return PerExpert(*(f"{module}.{{}}.{role}.weight" for role in roles))


def stacked(module: str) -> Stacked:
    return Stacked(f"{module}.gate_up_proj", f"{module}.down_proj")


def find_expert_layer(tensors: Finder, shape: ExpertShape, layouts: tuple[ExpertLayout, ...]) -> ExpertLayer:
    """In the first layout that the checkpoint has any tensor of."""
    names = next((one for one in layouts if any(tensors.has(name.format(0)) for name in one)), layouts[0])
    if isinstance(names, Stacked | Interleaved):
        experts = _with_joined_rows(tensors, shape, names)
    else:
        up = shape.intermediate_size, shape.hidden_size
        find = _stack if isinstance(names, Separate) else _one_by_one
        gates = find(tensors, names.gate, shape.experts, *up) if shape.gated else [None] * shape.experts
        ups, downs = (
            find(tensors, names.up, shape.experts, *up),
            find(tensors, names.down, shape.experts, *up[::-1]),
        )
        experts = tuple(map(ExpertRegions, gates, ups, downs))
    if any(expert.encodings != experts[0].encodings for expert in experts):
        raise ExpertdError(f"the experts of {tensors.prefix[:-1]} are stored in several formats")
    return ExpertLayer(shape.activation, experts, shape.clamp)


def _with_joined_rows(
    tensors: Finder, shape: ExpertShape, names: Stacked | Interleaved
) -> tuple[ExpertRegions, ...]:
    size = shape.intermediate_size
    if isinstance(names, Interleaved):
        find, gate_rows, up_rows = _interleaved, (0, size, 2), (1, size, 2)
    else:
        find, gate_rows, up_rows = _stack, (0, size, 1), (size, size, 1)
    pairs = zip(
        find(tensors, names.gate_up, shape.experts, 2 * size, shape.hidden_size),
        find(tensors, names.down, shape.experts, shape.hidden_size, size),
        strict=True,
    )
    return tuple(ExpertRegions(both.rows(*gate_rows), both.rows(*up_rows), down) for both, down in pairs)


def _one_by_one(tensors: Finder, name: str, count: int, rows: int, columns: int) -> list[StoredMatrix]:
    return [tensors.matrix(name.format(index), rows, columns) for index in range(count)]


def _stack(tensors: Finder, name: str, count: int, rows: int, columns: int) -> list[StoredMatrix]:
    stack, bias = tensors.matrix(name, count, rows, columns), name.removesuffix(".weight") + ".bias"
    if tensors.has(bias):
        stack = stack._replace(bias=tensors.region(bias, count, rows))
    return list(map(stack.item, range(count)))


def _interleaved(tensors: Finder, name: str, count: int, rows: int, columns: int) -> list[StoredMatrix]:
    bias = tensors.region(f"{name}_bias", count, rows)
    if tensors.index.is_quantized(tensors.prefix + name):
        return list(map(tensors.matrix(name, count, rows, columns)._replace(bias=bias).item, range(count)))
    values = tensors.region(name, count, columns, rows)
    return [StoredMatrix(values.item(index).transposed(), bias.item(index)) for index in range(count)]
