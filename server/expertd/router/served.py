"""Puts an engine around a loaded language model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from expertd.models.decoder import Decoder
from expertd.models.mtp import MtpHead
from expertd.models.state import PoolSizes
from expertd.planner.kv_cache import MAX_RUNNING
from expertd.planner.plan import KVBudget
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.dispatch.overlap import OverlapChooser
from expertd.router.engine.block_pool import BlockPool
from expertd.router.engine.core import Engine
from expertd.router.engine.pacing import Pace
from expertd.router.engine.runner import ModelRunner
from expertd.router.engine.scheduler import Scheduler
from expertd.router.engine.state_manager import StateManager
from expertd.router.engine.step import Runner, StepLimits
from expertd.router.engine.warmup import warm_up
from expertd.router.graphs.decode_runner import DecodeRunner
from expertd.router.sampling.grammars import Grammars
from expertd.router.speculation.draft_policy import MeasuredPolicy
from expertd.router.speculation.mtp_drafter import MtpDrafter
from expertd.router.speculation.prompt_lookup import PromptLookup
from expertd.router.speculation.speculator import Speculator

if TYPE_CHECKING:
    from expertd.models.hf.model import TransformersModel

# Sequences take turns within its steps, so more of them would add to the memory and not to the throughput.
_MAX_TRANSFORMERS_RUNNING = 16


@dataclass(frozen=True)
class ServedLanguageModel:
    engine: Engine
    vocab_size: int
    end_tokens: frozenset[int]
    max_model_len: int
    tokenizer: dict[str, bytes]
    grammars: Grammars


def native_runner(
    decoder: Decoder,
    pools: PoolSizes,
    limits: StepLimits,
    dispatcher: Dispatcher,
    *,
    graphs: bool,
    overlap: bool = False,
) -> Runner:
    eager = ModelRunner(decoder, pools, limits, OverlapChooser(dispatcher.membership) if overlap else None)
    return eager if decoder.kernels.host_weights else DecodeRunner(eager, dispatcher, graphs=graphs)


def make_engine(
    model: "Decoder | TransformersModel",
    dispatcher: Dispatcher,
    kv: KVBudget,
    max_batch_tokens: int,
    wake: Callable[[], None],
    *,
    graphs: bool = True,
    overlap: bool = False,
    paced: bool = True,
    speculate: bool = False,
    mtp: MtpHead | None = None,
) -> Engine:
    pace = Pace(max_batch_tokens) if paced else None
    if isinstance(model, Decoder):
        warm_up(model, kv.max_model_len)
        limits = StepLimits(max_batch_tokens, MAX_RUNNING, kv.max_model_len)
        state = StateManager.of(kv.pools, kv.idle_limit, kv.window, limits.tokens)
        scheduler = Scheduler(state, limits.tokens, limits.sequences)
        runner: Runner = native_runner(model, kv.pools, limits, dispatcher, graphs=graphs, overlap=overlap)
        mtp_drafter = MtpDrafter(mtp, dispatcher, kv.pools, limits.tokens) if mtp else None
        speculation = Speculator(PromptLookup(), MeasuredPolicy(), state, mtp_drafter) if speculate else None
        return Engine(scheduler, runner, dispatcher, wake, pace, speculation)
    from expertd.router.engine.hf_caches import TransformersCaches  # these import torch
    from expertd.router.engine.hf_runner import TransformersRunner

    blocks = BlockPool(kv.pools.blocks, kv.idle_limit)
    caches = TransformersCaches(blocks, kv.pools, model.state_sizes, max_batch_tokens)
    scheduler = Scheduler(StateManager(blocks, [caches]), max_batch_tokens, _MAX_TRANSFORMERS_RUNNING)
    runner = TransformersRunner(model, caches, max_batch_tokens)
    return Engine(scheduler, runner, dispatcher, wake, pace)
