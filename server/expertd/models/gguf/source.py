"""A language model in a GGUF file or split set."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from expertd.models.gguf.architectures import architecture_of, config_of
from expertd.models.gguf.conversion_effects import as_converted, with_rope_factors
from expertd.models.gguf.tensor_names import ROPE_FACTORS, GgufIndex
from expertd.models.native import DecoderSource
from expertd.models.source import LoadedModel
from expertd.models.spec import spec_of
from expertd.models.tensor_map import find_tensors
from expertd.runtime.errors import ExpertdError
from expertd.weights.gguf.container import read_headers
from expertd.weights.gguf.download import open_on_hub
from expertd.weights.gguf.vocabulary import end_tokens, tokenizer_files
from expertd.weights.tensor_index import TensorIndex
from expertd_kernels import PLAIN, Format, Kernels


class GgufSource(DecoderSource):
    def __init__(self, path: Path, expert_format: Format | None = None, *, has_weights: bool = True) -> None:
        """Without weights, the parts that are yet to download have their headers read on the hub."""
        header, name = read_headers(path, None if has_weights else open_on_hub, vocabulary=True), path.name
        architecture = architecture_of(header, name)
        config = config_of(header, name)
        spec = as_converted(spec_of(architecture.family, config, name), architecture)
        self._index = GgufIndex(header, name, config["num_hidden_layers"], architecture)
        self.tensors = find_tensors(spec, self._index)
        self._index.check_all_used()
        self._tokenizer = tokenizer_files(header.metadata)
        spec = replace(spec, end_tokens=end_tokens(header.metadata))
        super().__init__(path, spec, expert_format, has_weights=has_weights)
        if expert_format and (stored := [format for format in self.tensors.formats() if format not in PLAIN]):
            raise ExpertdError(f"{name} is already in {stored[0].traits.gguf}; leave out --quantize")

    @cached_property
    def index(self) -> TensorIndex:
        return self._index

    def tokenizer_files(self) -> dict[str, bytes]:
        return self._tokenizer

    def load(self, kernels: Kernels) -> LoadedModel:
        if ROPE_FACTORS in self.checkpoint:
            factors = self.checkpoint.read_floats(self.checkpoint.whole(ROPE_FACTORS))
            self.spec = with_rope_factors(self.spec, factors)
        return super().load(kernels)
