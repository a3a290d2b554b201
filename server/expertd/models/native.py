"""A language model of a family that our own decoder runs."""

from functools import cached_property, partial
from pathlib import Path

from expertd.layers.kinds import Kind
from expertd.layers.layer import LayerRequest, MoeLayer, Routed
from expertd.models.decoder import Decoder
from expertd.models.dense import DenseFormats, DenseLoader
from expertd.models.source import LoadedModel, ModelSource, Scratch, worker_scratch
from expertd.models.spec import read_spec
from expertd.models.tensor_map import ImpliedTensors, ModelTensors, find_tensors
from expertd.runtime.errors import ExpertdError
from expertd.weights.experts import ExpertLayer
from expertd_kernels import BLOCK_TOKENS, Format, Kernels


class NativeSource(ModelSource):
    def __init__(
        self, folder: Path, expert_format: Format | None = None, *, has_weights: bool = True
    ) -> None:
        """With an `expert_format`, the other large weights become int8."""
        super().__init__(folder, has_weights=has_weights)
        spec = self.spec = read_spec(folder)
        self.vocab_size, self.end_tokens, self.context = spec.vocab_size, spec.end_tokens, spec.context
        self.expert_format = expert_format
        self.precision = expert_format or spec.format
        if stored := spec.quantization:
            if expert_format:
                raise ExpertdError(f"this checkpoint is already in {stored.format}; leave out --quantize")
            self.precision += f" with experts in {stored.format}"

    @cached_property
    def tensors(self) -> ModelTensors:
        return find_tensors(self.spec, self.checkpoint if self.has_weights else ImpliedTensors(self.spec))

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
        loader = DenseLoader(self.checkpoint, kernels, self._formats, self.spec.norm_eps)
        decoder = Decoder(self.spec, self.tensors, loader)
        return LoadedModel(_moe_blocks(decoder), decoder)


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
