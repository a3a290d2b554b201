"""What every kind of MODEL answers. `serve`, `--dry-run` and the router all ask one of these."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from expertd.layers.layer import MoeLayer
from expertd.models.decoder import Decoder
from expertd.models.mtp import MtpHead
from expertd.models.state import StateSizes
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import WAVE_BYTES, ExpertLayer
from expertd.weights.gguf.container import open_checkpoint
from expertd.weights.hub import read_tokenizer_files
from expertd.weights.regions import StoredMatrix
from expertd_kernels import ExpertShape, Format, Kernels

if TYPE_CHECKING:
    from expertd.models.hf.model import TransformersModel


class Scratch(NamedTuple):
    """Bounds, in bytes, on the float32 arrays of the largest step and on the copies made of them."""

    router: int
    worker: int


class TokenPath(NamedTuple):
    """What a token passes through. The matrices have the formats in which the router holds them."""

    projections: list[StoredMatrix]
    head: list[StoredMatrix]
    sublayers: int
    top_k: int
    narrow_rows: bool


class LoadedModel(NamedTuple):
    layers: list[MoeLayer]  # that are served one at a time
    language: "Decoder | TransformersModel | None" = None
    mtp: MtpHead | None = None


class ModelSource(ABC):
    """Making one refuses a model that cannot be served. Only `load` reads any weights.

    It lists its tensors from the checkpoint's headers, or without a checkpoint from the config alone.
    """

    settings_digest = ""  # of single layers' settings; or that an MTP head adds a layer of experts
    expert_format: Format | None = None  # what workers quantise the experts to

    # A language model has these too.
    vocab_size = 0
    end_tokens: frozenset[int] = frozenset()
    context = 0

    def __init__(self, path: Path, *, has_weights: bool) -> None:
        """`path` is a folder, or the first file of a GGUF model."""
        self.path, self.has_weights = path, has_weights

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.path)

    def tokenizer_files(self) -> dict[str, bytes]:
        """A language model's, as transformers saves them."""
        return read_tokenizer_files(self.path)

    @property
    def precision(self) -> str:
        """For people."""
        return self.checkpoint.precision

    @property
    def plain_format(self) -> Format:
        """That of its activations. Single layers' are their users' inputs, so they keep every bit."""
        return Format.FLOAT32

    @property
    def has_narrow_rows(self) -> bool:
        """Whether 16 bits do for the rows that go to experts."""
        return self.plain_format is not Format.FLOAT32 or bool(self.expert_format)

    @abstractmethod
    def experts(self) -> list[ExpertLayer]:
        """The tensors that workers load, as they are stored."""

    @abstractmethod
    def dense_bytes(self) -> dict[str, int]:
        """The tensors that the router loads, each with the bytes that it then takes."""

    @abstractmethod
    def state_sizes(self) -> StateSizes:
        """What a sequence takes of the KV cache, over all layers."""

    @abstractmethod
    def scratch(self, max_batch_tokens: int, max_sequences: int) -> Scratch: ...

    def token_path(self) -> TokenPath | None:
        """Only our own decoder's is known."""
        return None

    def with_mtp_head(self) -> Self | None:
        """A source that lists and loads the checkpoint's MTP head too, if it has one.

        Raises ExpertdError for a head that cannot be used.
        """
        return None

    @abstractmethod
    def load(self, kernels: Kernels) -> LoadedModel: ...


def worker_scratch(shapes: Sequence[ExpertShape], pairs: int, hidden_size: int) -> int:
    """The bytes that a language model's largest call takes, on either backend."""
    return 4 * pairs * (max(shape.intermediate_size for shape in shapes) + 3 * hidden_size) + WAVE_BYTES
