"""What a router serves: a language model with its MoE blocks, or single layers."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from expertd.errors import ExpertdError
from expertd.layers.calls import Layer
from expertd.layers.conversion import settled
from expertd.layers.folder import is_converted
from expertd.layers.loading import blocks_of, load_layers, needs_of_layers
from expertd.layers.settings import Given
from expertd.memory import KVBudget
from expertd.models import hub
from expertd.models.checkpoint import Checkpoint
from expertd.models.choice import is_native, refuse_to_quantize
from expertd.models.decoder import Decoder
from expertd.models.experts import ExpertLayer, slot_bytes
from expertd.models.needs import MOST_RUNNING, Needs, needs_of
from expertd.models.requantised import planned
from expertd.models.spec import read_spec
from expertd.models.tensors import find_tensors
from expertd.router.blocks import Blocks
from expertd.router.engine import Engine
from expertd.router.grammars import Grammars
from expertd.router.pool import Pool
from expertd.router.runner import Runner
from expertd.router.scheduler import Scheduler
from expertd.router.warmup import warm_up
from expertd_kernels import Format

log = logging.getLogger("expertd.router")
# Sequences take turns within a step there, so more of them would add to the memory and not to the speed.
_MOST_BORROWED_RUNNING = 16


class Vocabulary(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def end_tokens(self) -> frozenset[int]: ...


@dataclass(frozen=True)
class Language:
    spec: Vocabulary
    engine: Engine
    tokenizer: dict[str, bytes]
    max_model_len: int
    grammars: Grammars


@dataclass(frozen=True)
class Loaded:
    layers: list[Layer]
    language: Language | None = None


class Source(Protocol):
    """It has read no weights yet, so that memory can be planned first."""

    checkpoint: Checkpoint
    experts: list[ExpertLayer]
    needs: Needs
    settings: str  # a digest

    def load(self, pool: Pool, kv: KVBudget | None, wake: Callable[[], None]) -> Loaded: ...


def open_source(
    folder: Path, given: Given, step_tokens: int, backend: str = "auto", quantize: Format | None = None
) -> Source:
    if is_converted(folder):
        if backend == "transformers":
            raise ExpertdError("--backend transformers is for language models, not for single layers")
        refuse_to_quantize(quantize, "single layers")
        return _Layers(folder, given)
    if given.assignments or given.preset:
        raise ExpertdError("--set and --preset are for single layers; a language model has its config.json")
    if is_native(folder, backend):
        return _LanguageModel(folder, step_tokens, quantize)
    refuse_to_quantize(quantize, "one that runs through transformers")
    return _BorrowedModel(folder, step_tokens)


class _LanguageModel:
    def __init__(self, folder: Path, step_tokens: int, quantize: Format | None) -> None:
        self._spec, self.checkpoint = read_spec(folder, quantize), Checkpoint(folder)
        self._tensors, self._step_tokens = find_tensors(self._spec, self.checkpoint), step_tokens
        self.experts, self.settings = self._tensors.experts, ""
        slot = slot_bytes(planned(self.experts, quantize) if quantize else self.experts)
        self.needs = replace(needs_of(self._spec, self._tensors.format, step_tokens), expert=slot)

    def load(self, pool: Pool, kv: KVBudget | None, wake: Callable[[], None]) -> Loaded:
        assert kv
        tokenizer = hub.read_tokenizer_files(self.checkpoint.folder)
        decoder = Decoder(self._spec, self._tensors, self.checkpoint, pool.kernels)
        warm_up(decoder, kv.max_model_len)
        scheduler = Scheduler(Blocks(kv.blocks, kv.idle_limit), self._step_tokens, MOST_RUNNING)
        engine = Engine(scheduler, Runner(decoder, pool, kv.blocks), wake)
        grammars = Grammars(tokenizer, self._spec.end_tokens)
        return Loaded(blocks_of(decoder), Language(self._spec, engine, tokenizer, kv.max_model_len, grammars))


class _BorrowedModel:
    """Its imports are late, because they take torch."""

    def __init__(self, folder: Path, step_tokens: int) -> None:
        from expertd.models.borrowed.layout import find_experts
        from expertd.models.borrowed.skeleton import Skeleton

        self._skeleton, self.checkpoint = Skeleton(folder), Checkpoint(folder)
        self.experts, self._dense = find_experts(self._skeleton, self.checkpoint)
        self._step_tokens, self.settings = step_tokens, ""
        self.needs = replace(self._skeleton.needs(step_tokens), expert=slot_bytes(self.experts))

    def load(self, pool: Pool, kv: KVBudget | None, wake: Callable[[], None]) -> Loaded:
        from expertd.models.borrowed.model import BorrowedModel
        from expertd.router.borrowed_runner import BorrowedRunner

        assert kv
        tokenizer = hub.read_tokenizer_files(self.checkpoint.folder)
        model = BorrowedModel(self._skeleton, self.checkpoint, self._dense, pool.kernels, pool)
        log.warning(
            "%s runs through transformers, which may be slower than the native backend",
            self._skeleton.model_type,
        )
        scheduler = Scheduler(Blocks(kv.blocks, 0), self._step_tokens, _MOST_BORROWED_RUNNING, share=False)
        engine = Engine(scheduler, BorrowedRunner(model, pool, self._step_tokens), wake)
        grammars = Grammars(tokenizer, self._skeleton.end_tokens)
        return Loaded([], Language(self._skeleton, engine, tokenizer, kv.max_model_len, grammars))


class _Layers:
    def __init__(self, folder: Path, given: Given) -> None:
        self._entries, self.checkpoint = settled(folder, given), Checkpoint(folder)
        self.experts = [entry.experts(self.checkpoint) for entry in self._entries]
        self.needs = needs_of_layers(self._entries, self.experts, self.checkpoint)
        text = json.dumps([vars(entry) for entry in self._entries], sort_keys=True)
        self.settings = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    def load(self, pool: Pool, kv: KVBudget | None, wake: Callable[[], None]) -> Loaded:
        return Loaded(load_layers(self._entries, self.experts, self.checkpoint, pool.kernels.device))
