"""What a router serves: a language model with its MoE blocks, or single layers."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from expertd.layers.conversion import settled
from expertd.layers.folder import is_converted
from expertd.layers.layer import MoeLayer
from expertd.layers.loading import blocks_of, load_layers, needs_of_layers
from expertd.layers.settings import SettingOverrides
from expertd.models.decoder import Decoder
from expertd.models.source import is_native, refuse_to_quantize
from expertd.models.spec import read_spec
from expertd.models.tensor_map import find_tensors
from expertd.planner.plan import KVBudget
from expertd.planner.requirements import MAX_RUNNING, Requirements, needs_of
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.engine.block_pool import BlockPool
from expertd.router.engine.core import Engine
from expertd.router.engine.runner import ModelRunner
from expertd.router.engine.scheduler import Scheduler
from expertd.router.engine.warmup import warm_up
from expertd.router.sampling.grammars import Grammars
from expertd.runtime.errors import ExpertdError
from expertd.weights import hub
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertLayer, slot_bytes
from expertd.weights.quantized_cache import planned
from expertd_kernels import Format

log = logging.getLogger("expertd.router")
# Sequences take turns within a step there, so more of them would add to the memory and not to the speed.
_MAX_BORROWED_RUNNING = 16


class Vocabulary(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def end_tokens(self) -> frozenset[int]: ...


@dataclass(frozen=True)
class ServedLanguageModel:
    spec: Vocabulary
    engine: Engine
    tokenizer: dict[str, bytes]
    max_model_len: int
    grammars: Grammars


@dataclass(frozen=True)
class Loaded:
    layers: list[MoeLayer]
    language: ServedLanguageModel | None = None


class Source(Protocol):
    """It has read no weights yet, so that memory can be planned first."""

    checkpoint: Checkpoint
    experts: list[ExpertLayer]
    requirements: Requirements
    settings: str  # a digest

    def load(self, dispatcher: Dispatcher, kv: KVBudget | None, wake: Callable[[], None]) -> Loaded: ...


def open_source(
    folder: Path,
    given: SettingOverrides,
    max_batch_tokens: int,
    backend: str = "auto",
    quantize: Format | None = None,
) -> Source:
    if is_converted(folder):
        if backend == "transformers":
            raise ExpertdError("--backend transformers is for language models, not for single layers")
        refuse_to_quantize(quantize, "single layers")
        return _Layers(folder, given)
    if given.assignments or given.preset:
        raise ExpertdError("--set and --preset are for single layers; a language model has its config.json")
    if is_native(folder, backend):
        return _LanguageModel(folder, max_batch_tokens, quantize)
    refuse_to_quantize(quantize, "one that runs through transformers")
    return _TransformersModel(folder, max_batch_tokens)


class _LanguageModel:
    def __init__(self, folder: Path, max_batch_tokens: int, quantize: Format | None) -> None:
        self._spec, self.checkpoint = read_spec(folder, quantize), Checkpoint(folder)
        self._tensors, self._max_batch_tokens = find_tensors(self._spec, self.checkpoint), max_batch_tokens
        self.experts, self.settings = self._tensors.experts, ""
        slot = slot_bytes(planned(self.experts, quantize) if quantize else self.experts)
        self.requirements = replace(needs_of(self._spec, self._tensors.format, max_batch_tokens), expert=slot)

    def load(self, dispatcher: Dispatcher, kv: KVBudget | None, wake: Callable[[], None]) -> Loaded:
        assert kv
        tokenizer = hub.read_tokenizer_files(self.checkpoint.folder)
        decoder = Decoder(self._spec, self._tensors, self.checkpoint, dispatcher.kernels)
        warm_up(decoder, kv.max_model_len)
        scheduler = Scheduler(BlockPool(kv.blocks, kv.idle_limit), self._max_batch_tokens, MAX_RUNNING)
        engine = Engine(scheduler, ModelRunner(decoder, dispatcher, kv.blocks), wake)
        grammars = Grammars(tokenizer, self._spec.end_tokens)
        return Loaded(
            blocks_of(decoder), ServedLanguageModel(self._spec, engine, tokenizer, kv.max_model_len, grammars)
        )


class _TransformersModel:
    """Its imports are late, because they take torch."""

    def __init__(self, folder: Path, max_batch_tokens: int) -> None:
        from expertd.models.hf.expert_regions import find_experts
        from expertd.models.hf.meta_model import MetaModel

        self._meta, self.checkpoint = MetaModel(folder), Checkpoint(folder)
        self.experts, self._dense = find_experts(self._meta, self.checkpoint)
        self._max_batch_tokens, self.settings = max_batch_tokens, ""
        self.requirements = replace(
            self._meta.requirements(max_batch_tokens), expert=slot_bytes(self.experts)
        )

    def load(self, dispatcher: Dispatcher, kv: KVBudget | None, wake: Callable[[], None]) -> Loaded:
        from expertd.models.hf.model import TransformersModel
        from expertd.router.engine.hf_runner import TransformersRunner

        assert kv
        tokenizer = hub.read_tokenizer_files(self.checkpoint.folder)
        model = TransformersModel(self._meta, self.checkpoint, self._dense, dispatcher.kernels, dispatcher)
        log.warning(
            "%s runs through transformers, which may be slower than the native backend",
            self._meta.model_type,
        )
        scheduler = Scheduler(
            BlockPool(kv.blocks, 0), self._max_batch_tokens, _MAX_BORROWED_RUNNING, share=False
        )
        engine = Engine(scheduler, TransformersRunner(model, dispatcher, self._max_batch_tokens), wake)
        grammars = Grammars(tokenizer, self._meta.end_tokens)
        return Loaded([], ServedLanguageModel(self._meta, engine, tokenizer, kv.max_model_len, grammars))


class _Layers:
    def __init__(self, folder: Path, given: SettingOverrides) -> None:
        self._entries, self.checkpoint = settled(folder, given), Checkpoint(folder)
        self.experts = [entry.experts(self.checkpoint) for entry in self._entries]
        self.requirements = needs_of_layers(self._entries, self.experts, self.checkpoint)
        text = json.dumps([vars(entry) for entry in self._entries], sort_keys=True)
        self.settings = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    def load(self, dispatcher: Dispatcher, kv: KVBudget | None, wake: Callable[[], None]) -> Loaded:
        return Loaded(load_layers(self._entries, self.experts, self.checkpoint, dispatcher.kernels.device))
