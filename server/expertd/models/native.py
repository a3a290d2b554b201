"""A language model of a family that our own decoder runs."""

import logging
from abc import abstractmethod
from functools import cached_property, partial
from pathlib import Path

from expertd.layers.kinds import Kind
from expertd.layers.layer import LayerRequest, MoeLayer, Routed
from expertd.models.decoder import Decoder
from expertd.models.dense import DenseFormats, DenseLoader
from expertd.models.source import LoadedModel, ModelSource, Scratch, worker_scratch
from expertd.models.spec import ModelSpec, read_spec
from expertd.models.tensor_map import ModelTensors, find_tensors
from expertd.runtime.errors import ExpertdError
from expertd.weights.experts import ExpertLayer
from expertd.weights.tensor_index import ImpliedIndex, SafetensorsIndex
from expertd_kernels import BLOCK_TOKENS, Format, Kernels

log = logging.getLogger("expertd.router")


class DecoderSource(ModelSource):
    """All that does not depend on the kind of file."""

    def __init__(
        self, path: Path, spec: ModelSpec, expert_format: Format | None, *, has_weights: bool
    ) -> None:
        """With an `expert_format`, the other large weights become int8."""
        super().__init__(path, has_weights=has_weights)
        self.spec, self.expert_format = spec, expert_format
        self.vocab_size, self.end_tokens, self.context = spec.vocab_size, spec.end_tokens, spec.context

    @cached_property
    @abstractmethod
    def tensors(self) -> ModelTensors: ...

    @property
    def precision(self) -> str:
        if self.expert_format:
            return self.expert_format
        dense, experts = self.tensors.formats(experts=False), self.tensors.formats(dense=False)
        if set(dense) == set(experts):
            return _names(self.tensors.formats())
        return f"{_names(dense)} with experts in {_names(experts)}"

    @cached_property
    def _formats(self) -> DenseFormats:
        return DenseFormats(self.tensors.format, int8=self.expert_format is not None)

    def experts(self) -> list[ExpertLayer]:
        return self.tensors.experts

    def dense_bytes(self) -> dict[str, int]:
        return {name: self._formats.nbytes(tensor) for name, tensor in self.tensors.dense().items()}

    def kv_bytes(self) -> int:
        """The CPU pads a head to whole vectors."""
        values = sum(one.kv.kv_heads * (one.kv.head_dim + -one.kv.head_dim % 16) for one in self.spec.layers)
        return 2 * values * self.tensors.format.storage.itemsize

    def scratch(self, max_batch_tokens: int, max_sequences: int) -> Scratch:
        spec, layers, hidden_size = self.spec, self.spec.layers, self.spec.hidden_size
        pairs = max_batch_tokens * max(layer.top_k for layer in layers)
        widest = max(
            12 * hidden_size,
            *(4 * layer.heads * layer.kv.head_dim for layer in layers),
            *(2 * layer.dense.intermediate_size for layer in layers if layer.dense),
        )
        logits = 3 * min(max_batch_tokens, max_sequences) * spec.vocab_size
        gates = hidden_size * sum(shape.experts for shape in spec.experts)  # a GPU keeps float32 copies
        block_table = max_sequences * spec.context // BLOCK_TOKENS
        router = 4 * (max_batch_tokens * widest + 2 * pairs * hidden_size + logits + gates + block_table)
        return Scratch(router, worker_scratch(spec.experts, pairs, hidden_size))

    def load(self, kernels: Kernels) -> LoadedModel:
        if slow := [format for format in self.tensors.formats() if format.traits.codebook]:
            log.warning("weights in %s take a slower path than those of the other types", _names(slow))
        loader = DenseLoader(self.checkpoint, kernels, self._formats, self.spec.norm_eps)
        decoder = Decoder(self.spec, self.tensors, loader)
        return LoadedModel(_moe_blocks(decoder), decoder)


class NativeSource(DecoderSource):
    """A folder that transformers saved."""

    def __init__(
        self, folder: Path, expert_format: Format | None = None, *, has_weights: bool = True
    ) -> None:
        super().__init__(folder, read_spec(folder), expert_format, has_weights=has_weights)
        if expert_format and (stored := self.spec.quantization):
            raise ExpertdError(f"this checkpoint is already in {stored.name}; leave out --quantize")

    @cached_property
    def tensors(self) -> ModelTensors:
        spec = self.spec
        if not self.has_weights:
            return find_tensors(spec, ImpliedIndex(spec.format, spec.quantization))
        return find_tensors(spec, SafetensorsIndex(self.checkpoint, spec.quantization))


def _names(formats: list[Format]) -> str:
    return " + ".join(format.traits.gguf or format for format in formats)


def _moe_blocks(decoder: Decoder) -> list[MoeLayer]:
    """Each is named as its module is in transformers."""

    def route(number: int, request: LayerRequest) -> Routed:
        shape = request.x.shape
        x, ids, weights, shared = decoder.route(
            number, decoder.kernels.upload(request.x.reshape(-1, shape[-1]))
        )
        return Routed(x, ids, weights, lambda y: (y if shared is None else y + shared).reshape(shape))

    blocks: list[MoeLayer] = []
    for number, layer in enumerate(decoder.spec.layers):
        if shape := layer.experts:
            name, settings = f"model.layers.{number}.{decoder.spec.family.block}", {"top_k": layer.top_k}
            blocks.append(MoeLayer(name, Kind.BLOCK, settings, len(blocks), shape, partial(route, number)))
    return blocks
