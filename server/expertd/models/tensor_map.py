"""Finds every tensor that a model needs in its checkpoint, and reads none of them."""

import itertools
from collections import Counter
from dataclasses import dataclass

from expertd.models.families.family import Sublayer
from expertd.models.finder import Finder, FoundTensors, Projection
from expertd.models.spec import ModelSpec
from expertd.weights.experts import ExpertLayer
from expertd.weights.regions import Region
from expertd.weights.tensor_index import TensorIndex
from expertd_kernels import PLAIN, Format, Host


@dataclass(frozen=True)
class ModelTensors:
    outer: (
        FoundTensors  # the embedding, what precedes the head, and the head unless the embedding serves as one
    )
    sublayers: tuple[FoundTensors, ...]

    @property
    def experts(self) -> list[ExpertLayer]:
        """The experts of each layer that has any."""
        return [one.experts for one in self.sublayers if one.experts]

    @property
    def format(self) -> Format:
        """The plain format that sets the precision of the KV cache, and of what has to be decoded."""
        inputs = [one.matrices["in"] for one in self.sublayers if "in" in one.matrices]
        stored = (one.parts[0].values.format for one in (*inputs[:1], self.outer.matrices["embedding"]))
        return next((format for format in stored if format in PLAIN), Format.FLOAT16)

    def formats(self, *, dense: bool = True, experts: bool = True) -> list[Format]:
        """Those that the large matrices are stored in, the one with the most bytes first."""
        sizes: Counter[Format] = Counter()
        for tensor in self.dense().values() if dense else ():
            for part in tensor.parts if isinstance(tensor, Projection) and tensor.quantizable else ():
                sizes[part.values.format] += part.values.nbytes
        for layer in self.experts if experts else ():
            for matrix in filter(None, layer.experts[0]):
                sizes[matrix.values.format] += matrix.values.nbytes * len(layer.experts)
        return [format for format, _ in sizes.most_common()]

    def dense(self) -> dict[str, Region | Host | Projection]:
        """Every tensor that the router loads."""
        named: dict[str, Region | Host | Projection] = {**self.outer.vectors, **self.outer.matrices}
        for number, found in enumerate(self.sublayers):
            named |= {f"{number}.{key}": one for key, one in (found.vectors | found.matrices).items()}
        return named


def find_sublayer(sublayer: Sublayer, finder: Finder) -> FoundTensors:
    sublayer.body.find(finder)
    sublayer.residual.find(finder)
    return finder.found


def find_tensors(spec: ModelSpec, index: TensorIndex) -> ModelTensors:
    places = list(itertools.product(spec.roots, spec.family.embeddings))
    root, embedding = next((place for place in places if f"{''.join(place)}.weight" in index), places[0])

    outer, top = Finder(index, root, spec.hidden_size), Finder(index, "", spec.hidden_size)
    outer.add_projection("embedding", outer.linear(embedding, spec.vocab_size))
    sublayers = tuple(
        find_sublayer(sublayer, Finder(index, f"{root}layers.{number}.", spec.hidden_size))
        for number, sublayer in spec.sublayers
    )
    spec.final.find(outer)
    head = top.first("lm_head", "language_model.lm_head")
    if not spec.tied_head or top.has(f"{head}.weight"):
        outer.add_projection("head", top.linear(head, spec.vocab_size))
    return ModelTensors(outer.found, sublayers)
