"""Decides how the router holds each of a transformers model's other tensors, and reads none of them."""

from collections import defaultdict
from dataclasses import dataclass, field

from torch import nn
from transformers import core_model_loading as loading

from expertd.models.dense import DenseFormats
from expertd.models.finder import Projection
from expertd.models.hf.checkpoint_names import CheckpointNames, TensorOrigin
from expertd.models.hf.meta_model import MetaModel
from expertd.runtime.errors import ExpertdError
from expertd.weights.regions import StoredMatrix
from expertd.weights.tensor_index import ImpliedIndex, SafetensorsIndex
from expertd_kernels import Format

AS_STORED = DenseFormats(Format.FLOAT32)
_GATES = "gate", "router"  # stay in float32, since rounding would change which experts win


@dataclass
class DenseLayout:
    """The first two are by the model's names, and the others by the checkpoint's."""

    held: dict[str, Projection] = field(default_factory=dict)  # the kernels multiply by them as stored
    tied: dict[str, str] = field(default_factory=dict)  # each is not stored, and stands for the other
    plain: list[str] = field(default_factory=list)  # transformers converts these to float32
    decoded: dict[str, StoredMatrix] = field(default_factory=dict)  # and these, once they are decoded

    def nbytes(self, meta: MetaModel) -> dict[str, int]:
        return {
            name: AS_STORED.nbytes(self.held[name]) if name in self.held else tensor.nbytes
            for name, tensor in meta.dense_tensors.items()
            if name not in self.tied
        }


def find_dense(meta: MetaModel, origins: dict[str, TensorOrigin], index: SafetensorsIndex) -> DenseLayout:
    layout, holdable = DenseLayout(tied=_tied(meta, set(origins))), holdable_weights(meta)
    for target, tensor in meta.dense_tensors.items():
        if not (origin := origins.get(target)):
            continue
        if not (tensor.is_floating_point() and tensor.ndim > 1):
            layout.plain += origin.names
            continue
        parts = {name: index.whole(name, tensor.shape[-1]) for name in origin.names}
        if target in holdable and _only_joins_rows(origin):
            layout.held[target] = _projection(target, parts, tuple(tensor.shape))
        else:
            layout.plain += [name for name, part in parts.items() if not part.scales]
            layout.decoded |= {name: part for name, part in parts.items() if part.scales}
    return layout


def implied_dense(meta: MetaModel, names: CheckpointNames, index: ImpliedIndex) -> DenseLayout:
    """The sizes that the config implies, for a checkpoint that is not here."""
    layout = DenseLayout(tied=_tied(meta, set()))
    published = {target: names.published(target) for target in holdable_weights(meta) - set(layout.tied)}
    origins = names.origins(published.values())
    for target, name in published.items():
        if target in origins and _only_joins_rows(origins[target]):
            layout.held[target] = Projection.of(index.matrix(name, *meta.dense_tensors[target].shape))
    return layout


def holdable_weights(meta: MetaModel) -> set[str]:
    """Those of embeddings and of plain linear modules."""

    def is_holdable(name: str) -> bool:
        path, _, tensor = name.rpartition(".")
        module = meta.model.get_submodule(path)
        is_linear = type(module).forward is nn.Linear.forward and path.rpartition(".")[2] not in _GATES
        return tensor == "weight" and (is_linear or isinstance(module, nn.Embedding))

    return {name for group in _aliases(meta) if all(map(is_holdable, group)) for name in group}


def _aliases(meta: MetaModel) -> list[list[str]]:
    """Each tensor's names."""
    groups: defaultdict[int, list[str]] = defaultdict(list)
    for name, tensor in meta.dense_tensors.items():
        groups[id(tensor)].append(name)
    return list(groups.values())


def _tied(meta: MetaModel, stored: set[str]) -> dict[str, str]:
    """A tied weight is held again if the checkpoint stores it again."""
    tied: dict[str, str] = {}
    for group in _aliases(meta):
        source = next((name for name in group if name in stored), group[0])
        tied |= {name: source for name in group if name != source and name not in stored}
    return tied


def _only_joins_rows(origin: TensorOrigin) -> bool:
    return all(type(one) is loading.Concatenate and one.dim == 0 for one in origin.operations)


def _projection(target: str, parts: dict[str, StoredMatrix], shape: tuple[int, ...]) -> Projection:
    projection = Projection.of(*parts.values())
    fit = all(len(part.values.shape) == 2 and part.shape[1] == shape[1] for part in projection.parts)
    if not fit or projection.shape != shape:
        raise ExpertdError(
            f"the tensors for {target} do not make up the shape {list(shape)} that config.json implies"
        )
    return projection
