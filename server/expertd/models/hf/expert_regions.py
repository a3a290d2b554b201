"""Finds the experts in a checkpoint, by doing transformers' conversions on byte ranges instead of tensors."""

from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from expertd.models.hf.meta_model import ExpertsModule, MetaModel
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertLayer, ExpertRegions
from expertd.weights.regions import Region, StoredMatrix
from expertd_kernels import Format

# One expert's part of a stacked tensor: pieces that follow each other along its rows.
Pieces: TypeAlias = list[Region]


class CheckpointLayout(NamedTuple):
    experts: list[ExpertLayer]
    dense: list[str]  # the checkpoint's other tensors


def find_experts(meta: MetaModel, checkpoint: Checkpoint) -> CheckpointLayout:
    model, transforms = meta.model, get_model_conversion_mapping(meta.model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    wanted = {f"{block.name}.{tensor}" for block in meta.blocks for tensor in block.tensors}

    sources: defaultdict[str, dict[str | None, list[str]]] = defaultdict(dict)
    dense = []
    for name in sorted(checkpoint.names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target in wanted:
            sources[target].setdefault(pattern, []).append(name)
        else:
            dense.append(name)

    def stacked(target: str, shape: tuple[int, ...]) -> list[Pieces]:
        if not (found := sources[target]):
            raise ExpertdError(f"the checkpoint in {checkpoint.path} has no tensor for {target}")
        converter = by_pattern.get(next(iter(found)))
        patterns = converter.source_patterns if converter else [None]
        groups = [[checkpoint.whole(name) for name in found[one]] for one in patterns if one in found]
        experts = _convert(groups, converter.operations if converter else [], shape)
        if len(experts) != shape[0] or any(_joined_shape(pieces) != shape[1:] for pieces in experts):
            raise ExpertdError(
                f"the tensors for {target} do not make up the shape {list(shape)} that config.json implies"
            )
        return experts

    def layer(block: ExpertsModule) -> ExpertLayer:
        tensors = {name: stacked(f"{block.name}.{name}", shape) for name, shape in block.tensors.items()}
        experts = tuple(
            _expert(block, {name: parts[index] for name, parts in tensors.items()})
            for index in range(block.shape.experts)
        )
        if len({one.format for expert in experts for one in expert.encodings}) > 1:
            raise ExpertdError(f"the experts of {block.name} are stored in several formats")
        return ExpertLayer(block.shape.activation, experts)

    return CheckpointLayout([layer(block) for block in meta.blocks], dense)


def implied_experts(block: ExpertsModule, format: Format) -> ExpertLayer:
    """The sizes that the config implies, for a checkpoint that is not here."""
    tensors = {name: [Region(0, 0, shape[1:], format)] for name, shape in block.tensors.items()}
    return ExpertLayer(block.shape.activation, (_expert(block, tensors),) * block.shape.experts)


def _convert(groups: list[list[Region]], operations: list[Any], shape: tuple[int, ...]) -> list[Pieces]:
    """`groups` has the tensors that match each of a converter's patterns. They are joined along the rows."""
    if operations and isinstance(operations[0], loading.MergeModulelist) and operations[0].dim == 0:
        stacks, operations = groups, operations[1:]
    else:
        stacks = [[one.item(index) for one in group for index in range(one.shape[0])] for group in groups]
    if len(set(map(len, stacks))) > 1:
        return []
    experts = [list(pieces) for pieces in zip(*stacks, strict=True)]
    for operation in operations:
        match type(operation), vars(operation):
            case loading.Concatenate, {"dim": 1}:
                pass
            case loading.Transpose, {"dim0": 1 | -2, "dim1": 2 | -1} | {"dim0": 2 | -1, "dim1": 1 | -2}:
                if not (operation.check_dims and _joined_shape(experts[0]) == shape[1:]):
                    experts = [[_whole(pieces).transposed()] for pieces in experts]
            case loading.Interleave, {"dim": 1, "inverse": False}:
                experts = [_halves(_whole(pieces), interleaved=True) for pieces in experts]
            case _:
                raise ExpertdError(
                    f"workers cannot read experts that need transformers' {type(operation).__name__}"
                )
    return experts


def _expert(block: ExpertsModule, tensors: dict[str, Pieces]) -> ExpertRegions:
    if block.module.is_transposed:
        tensors = {name: [_whole(pieces).transposed()] for name, pieces in tensors.items()}

    def one(name: str) -> Region | None:
        return _whole(tensors[name]) if name in tensors else None

    def two(pieces: Pieces) -> Pieces:
        apart = len(pieces) == 2 and pieces[0].shape == pieces[1].shape and not block.function.interleaved
        return pieces if apart else _halves(_whole(pieces), block.function.interleaved)

    down = StoredMatrix(_whole(tensors["down_proj"]), one("down_proj_bias"))
    if not block.shape.gated:
        return ExpertRegions(None, StoredMatrix(_whole(tensors["up_proj"]), one("up_proj_bias")), down)
    gate, up = two(tensors["gate_up_proj"])
    gate_bias, up_bias = two(tensors["gate_up_proj_bias"]) if "gate_up_proj_bias" in tensors else (None, None)
    return ExpertRegions(StoredMatrix(gate, gate_bias), StoredMatrix(up, up_bias), down)


def _halves(region: Region, interleaved: bool) -> Pieces:
    half = region.shape[0] // 2
    if interleaved:
        return [region.rows(0, half, 2), region.rows(1, half, 2)]
    return [region.rows(0, half), region.rows(half, half)]


def _whole(pieces: Pieces) -> Region:
    if len(pieces) > 1:
        raise ExpertdError("workers cannot read an expert's matrix that is stored in several tensors")
    return pieces[0]


def _joined_shape(pieces: Pieces) -> tuple[int, ...]:
    rest = {piece.shape[1:] for piece in pieces}
    return (sum(piece.shape[0] for piece in pieces), *rest.pop()) if len(rest) == 1 else ()
