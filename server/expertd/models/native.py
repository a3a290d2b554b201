"""A language model of a family that our own decoder runs."""

import copy
import logging
from abc import abstractmethod
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from expertd.layers.kinds import Kind
from expertd.layers.layer import LayerRequest, MoeLayer, Routed
from expertd.models.decoder import Decoder
from expertd.models.dense import DenseFormats, DenseLoader
from expertd.models.mtp import MtpHead, find_mtp_tensors, stored_root
from expertd.models.source import LoadedModel, ModelSource, Scratch, TokenPath, worker_scratch
from expertd.models.spec import ModelSpec, read_spec
from expertd.models.state import StateSizes
from expertd.models.sublayers.feed_forward import Moe, SparseBlock
from expertd.models.tensor_map import ModelTensors, find_tensors
from expertd.runtime.errors import ExpertdError
from expertd.weights.experts import WITH_MTP_HEAD, ExpertLayer
from expertd.weights.tensor_index import ImpliedIndex, SafetensorsIndex, TensorIndex
from expertd_kernels import BLOCK_TOKENS, PLAIN, Format, Kernels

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
        self.mtp_tensors: ModelTensors | None = None

    @cached_property
    @abstractmethod
    def index(self) -> TensorIndex: ...

    @cached_property
    def tensors(self) -> ModelTensors:
        return find_tensors(self.spec, self.index)

    def with_mtp_head(self) -> Self | None:
        spec = self.spec
        if not spec.mtp or not (stored_root(self.index) or (spec.declares_mtp and not self.has_weights)):
            return None
        tensors = find_mtp_tensors(spec, spec.mtp, self.index)
        if self.expert_format and (stored := [format for format in tensors.formats() if format not in PLAIN]):
            raise ExpertdError(f"it is already in {_names(stored)}, so --quantize cannot convert it")
        source = copy.copy(self)
        source.mtp_tensors, source.settings_digest = tensors, WITH_MTP_HEAD
        return source

    @property
    def precision(self) -> str:
        if self.expert_format:
            return self.expert_format
        dense, experts = self.tensors.formats(experts=False), self.tensors.formats(dense=False)
        if set(dense) == set(experts):
            return _names(self.tensors.formats())
        return f"{_names(dense)} with experts in {_names(experts)}"

    @property
    def plain_format(self) -> Format:
        return self.tensors.format

    @cached_property
    def _formats(self) -> DenseFormats:
        return DenseFormats(self.tensors.format, int8=self.expert_format is not None)

    @property
    def _top_k(self) -> int:
        return max(body.top_k for body in self.spec.bodies if isinstance(body, Moe))

    def experts(self) -> list[ExpertLayer]:
        return self.tensors.experts + (self.mtp_tensors.experts if self.mtp_tensors else [])

    def dense_bytes(self) -> dict[str, int]:
        named = self.tensors.dense()
        if self.mtp_tensors:
            named |= {f"mtp.{name}": tensor for name, tensor in self.mtp_tensors.dense().items()}
        return {name: self._formats.nbytes(tensor) for name, tensor in named.items()}

    def state_sizes(self) -> StateSizes:
        sizes = self.spec.state_sizes(self.tensors.format)
        if self.mtp_tensors and self.spec.mtp:
            sizes += self.spec.mtp.attention.state_sizes(self.tensors.format)
        return sizes

    def scratch(self, max_batch_tokens: int, max_sequences: int) -> Scratch:
        spec, hidden_size = self.spec, self.spec.hidden_size
        pairs = max_batch_tokens * self._top_k
        each_token = 8 * spec.streams * hidden_size + max(body.scratch for body in spec.bodies)
        logits = 3 * min(max_batch_tokens, max_sequences) * spec.vocab_size
        gates = hidden_size * sum(shape.experts for shape in spec.experts)  # a GPU keeps float32 copies
        block_tables = 2 * max_sequences * spec.context // BLOCK_TOKENS
        router = 4 * (max_batch_tokens * each_token + logits + gates + block_tables)
        if self.mtp_tensors:
            # The head joins a step's hidden states to embeddings, and keeps up to a block for each sequence.
            router += 4 * hidden_size * (6 * max_batch_tokens + BLOCK_TOKENS * max_sequences)
        return Scratch(router, worker_scratch(spec.experts, pairs, hidden_size))

    def token_path(self) -> TokenPath:
        outer, sublayers = self.tensors.outer.matrices, self.tensors.sublayers
        runs = (self._formats.runs(one) for found in sublayers for one in found.matrices.values())
        projections = [run.matrix for some in runs for run in some]
        head = [run.matrix for run in self._formats.runs(outer.get("head", outer["embedding"]))]
        return TokenPath(projections, head, len(sublayers), self._top_k, self.has_narrow_rows)

    def load(self, kernels: Kernels) -> LoadedModel:
        if slow := [format for format in self.tensors.formats() if format.traits.codebook]:
            log.warning("weights in %s take a slower path than those of the other types", _names(slow))
        loader = DenseLoader(self.checkpoint, kernels, self._formats)
        decoder = Decoder(self.spec, self.tensors, loader)
        mtp = MtpHead(decoder, self.mtp_tensors, loader) if self.mtp_tensors else None
        return LoadedModel(_moe_blocks(decoder), decoder, mtp)


class NativeSource(DecoderSource):
    """A folder that transformers saved."""

    def __init__(
        self, folder: Path, expert_format: Format | None = None, *, has_weights: bool = True
    ) -> None:
        super().__init__(folder, read_spec(folder), expert_format, has_weights=has_weights)
        if expert_format and (stored := self.spec.quantization):
            raise ExpertdError(f"this checkpoint is already in {stored.name}; leave out --quantize")

    @cached_property
    def index(self) -> TensorIndex:
        if not self.has_weights:
            return ImpliedIndex(self.spec.format, self.spec.quantization)
        return SafetensorsIndex(self.checkpoint, self.spec.quantization)


def _names(formats: list[Format]) -> str:
    return " + ".join(format.traits.gguf or format for format in formats)


def _moe_blocks(decoder: Decoder) -> list[MoeLayer]:
    """Those that are a gate and experts on one input. Each is named as its module is in transformers."""

    def route(block: SparseBlock, request: LayerRequest) -> Routed:
        shape = request.x.shape
        x, ids, weights = block.gate(decoder.kernels.upload(request.x.reshape(-1, shape[-1])), None)
        shared = block.shared(x) if block.shared else None
        return Routed(x, ids, weights, lambda y: (y if shared is None else y + shared).reshape(shape))

    blocks = []
    for (number, _), body in zip(decoder.spec.sublayers, decoder.bodies, strict=True):
        if isinstance(body, SparseBlock) and not body.spec.latent:
            name, settings = f"model.layers.{number}.{body.spec.module}", {"top_k": body.spec.top_k}
            blocks.append(
                MoeLayer(name, Kind.BLOCK, settings, body.index, body.spec.shape, partial(route, body))
            )
    return blocks
