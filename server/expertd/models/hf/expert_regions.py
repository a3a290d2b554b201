"""Finds the experts in a checkpoint, by doing transformers' conversions on byte ranges instead of tensors."""

import itertools
from typing import Any, TypeAlias

from transformers import core_model_loading as loading

from expertd.models.hf.checkpoint_names import CheckpointNames, TensorOrigin
from expertd.models.hf.inkling_experts import find_inkling_experts
from expertd.models.hf.meta_model import ExpertsModule
from expertd.runtime.errors import ExpertdError
from expertd.weights.experts import ExpertLayer, ExpertRegions
from expertd.weights.regions import StoredMatrix
from expertd.weights.tensor_index import ImpliedIndex, SafetensorsIndex

# One expert's part of a stacked tensor: pieces that follow each other along its rows. A bias is one too.
Pieces: TypeAlias = list[StoredMatrix]


def find_experts(
    block: ExpertsModule, origins: dict[str, TensorOrigin], index: SafetensorsIndex
) -> ExpertLayer:
    tensors = {name: _stacked(block, name, origins, index) for name in block.tensors}
    experts = tuple(
        _expert(block, {name: parts[number] for name, parts in tensors.items()})
        for number in range(block.shape.experts)
    )
    if any(expert.encodings != experts[0].encodings for expert in experts):
        raise ExpertdError(f"the experts of {block.name} are stored in several formats")
    return ExpertLayer(block.shape.activation, experts, block.shape.clamp)


def implied_experts(block: ExpertsModule, names: CheckpointNames, index: ImpliedIndex) -> ExpertLayer:
    """The sizes that the config implies, for a checkpoint that is not here."""

    def matrix(tensor: str) -> StoredMatrix:
        name, (rows, columns) = names.published(f"{block.name}.{tensor}"), _expert_shape(block, tensor)
        rows //= 2 if tensor == "gate_up_proj" else 1
        bias = index.region(name, rows) if f"{tensor}_bias" in block.tensors else None
        return index.matrix(name, rows, columns)._replace(bias=bias)

    up = matrix("gate_up_proj" if block.shape.gated else "up_proj")
    expert = ExpertRegions(up if block.shape.gated else None, up, matrix("down_proj"))
    return ExpertLayer(block.shape.activation, (expert,) * block.shape.experts, block.shape.clamp)


def _expert_shape(block: ExpertsModule, tensor: str) -> tuple[int, ...]:
    """As workers have it: `[out, in]`, or `[out]` for a bias."""
    shape = block.tensors[tensor][1:]
    return shape[::-1] if block.module.is_transposed else shape


def _stacked(
    block: ExpertsModule, tensor: str, origins: dict[str, TensorOrigin], index: SafetensorsIndex
) -> list[Pieces]:
    """Each expert's pieces, as `[out, in]`. Quantised matrices are stored so in every family."""
    target, shape, wanted = f"{block.name}.{tensor}", block.tensors[tensor], _expert_shape(block, tensor)
    origin = origins.get(target) or _one_by_one(block, tensor, origins)
    if not origin:
        raise ExpertdError(f"the checkpoint in {index.path} has no tensor for {target}")
    if any(map(_dequantizes, origin.operations)) and len(origin.groups) > 1:
        groups = [find_inkling_experts(index.checkpoint, origin.names[0], *shape)]
        origin = TensorOrigin(origin.groups, [loading.MergeModulelist(dim=0), *origin.operations])
    else:
        groups = [[index.whole(name, wanted[-1]) for name in group] for group in origin.groups]
    is_upright = target not in origins or bool(groups[0][0].scales)
    experts = _convert(groups, origin.operations, wanted if is_upright else shape[1:])
    if block.module.is_transposed and not is_upright:
        experts = [_transposed(pieces) for pieces in experts]
    if len(experts) != shape[0] or any(_joined_shape(pieces) != wanted for pieces in experts):
        raise ExpertdError(
            f"the tensors for {target} do not make up the shape {list(shape)} that config.json implies"
        )
    return experts


def _one_by_one(block: ExpertsModule, tensor: str, origins: dict[str, TensorOrigin]) -> TensorOrigin | None:
    """Quantising tools give each expert modules of its own, also in a family that is published stacked."""
    roles = ["gate_proj", "up_proj"] if tensor == "gate_up_proj" else [tensor]
    targets = [[f"{block.name}.{n}.{role}.weight" for n in range(block.shape.experts)] for role in roles]
    if not all(target in origins for group in targets for target in group):
        return None
    groups = [[origins[target].names[0] for target in group] for group in targets]
    return TensorOrigin(groups, [loading.MergeModulelist(dim=0)])


def _convert(groups: list[Pieces], operations: list[Any], shape: tuple[int, ...]) -> list[Pieces]:
    """The groups are joined along the rows. `shape` is what one expert's result should have."""
    if operations and isinstance(operations[0], loading.MergeModulelist) and operations[0].dim == 0:
        stacks, operations = groups, operations[1:]
    else:
        stacks = [[one.item(n) for one in group for n in range(one.values.shape[0])] for group in groups]
    if len(set(map(len, stacks))) > 1:
        return []
    experts = [list(pieces) for pieces in zip(*stacks, strict=True)]
    for operation in itertools.filterfalse(_dequantizes, operations):
        match type(operation), vars(operation):
            case loading.Concatenate, {"dim": 1}:
                pass
            case loading.Transpose, {"dim0": 1 | -2, "dim1": 2 | -1} | {"dim0": 2 | -1, "dim1": 1 | -2}:
                if not (operation.check_dims and _joined_shape(experts[0]) == shape):
                    experts = [_transposed(pieces) for pieces in experts]
            case loading.Interleave, {"dim": 1, "inverse": False}:
                experts = [_halves(_whole(pieces), interleaved=True) for pieces in experts]
            case _:
                raise ExpertdError(
                    f"workers cannot read experts that need transformers' {type(operation).__name__}"
                )
    return experts


def _dequantizes(operation: Any) -> bool:
    """Such an operation leaves a plain tensor as it is."""
    return type(operation).__name__.endswith("DequantizeExperts")


def _expert(block: ExpertsModule, tensors: dict[str, Pieces]) -> ExpertRegions:
    def matrices(name: str, count: int) -> Pieces:
        weights = split(tensors[name], count)
        if f"{name}_bias" not in tensors:
            return weights
        biases = split(tensors[f"{name}_bias"], count)
        return [weight._replace(bias=bias.values) for weight, bias in zip(weights, biases, strict=True)]

    def split(pieces: Pieces, count: int) -> Pieces:
        if count == 1:
            return [_whole(pieces)]
        apart = len(pieces) == 2 and _shape(pieces[0]) == _shape(pieces[1]) and not block.function.interleaved
        return pieces if apart else _halves(_whole(pieces), block.function.interleaved)

    (down,) = matrices("down_proj", 1)
    if not block.shape.gated:
        return ExpertRegions(None, matrices("up_proj", 1)[0], down)
    gate, up = matrices("gate_up_proj", 2)
    return ExpertRegions(gate, up, down)


def _halves(piece: StoredMatrix, interleaved: bool) -> Pieces:
    half = piece.values.shape[0] // 2
    if interleaved:
        return [piece.rows(0, half, 2), piece.rows(1, half, 2)]
    return [piece.rows(0, half), piece.rows(half, half)]


def _transposed(pieces: Pieces) -> Pieces:
    if (piece := _whole(pieces)).scales:
        raise ExpertdError("workers cannot read quantised experts that are stored transposed")
    return [StoredMatrix(piece.values.transposed())]


def _whole(pieces: Pieces) -> StoredMatrix:
    if len(pieces) > 1:
        raise ExpertdError("workers cannot read an expert's matrix that is stored in several tensors")
    return pieces[0]


def _shape(piece: StoredMatrix) -> tuple[int, ...]:
    return piece.shape if piece.scales else piece.values.shape


def _joined_shape(pieces: Pieces) -> tuple[int, ...]:
    rest = {_shape(piece)[1:] for piece in pieces}
    return (sum(_shape(piece)[0] for piece in pieces), *rest.pop()) if len(rest) == 1 else ()
