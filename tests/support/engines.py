"""The router's parts in the test's own process, with local workers."""

import numpy as np

from expertd.links.local import LocalLink
from expertd.links.store import RendezvousStore
from expertd.models.gguf.source import GgufSource
from expertd.models.native import NativeSource
from expertd.models.state import PoolSizes, blocks_for
from expertd.planner.requirements import requirements_of
from expertd.router.cluster.member import Member
from expertd.router.cluster.membership import Membership
from expertd.router.cluster.placer import Placer
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.engine.buffers import InputBuffers
from expertd.router.engine.core import Engine, RequestStream
from expertd.router.engine.scheduler import Scheduler
from expertd.router.engine.sequence import Chunk, EngineRequest, Sequence
from expertd.router.engine.state_manager import StateManager
from expertd.router.engine.step import StepLimits
from expertd.router.placement.quotas import Speed
from expertd.router.served import native_runner
from expertd.weights.quantized_cache import open_quantized
from expertd.worker.worker import Worker
from expertd_kernels import BLOCK_TOKENS
from tests.support.kernels import cpu_kernels
from tests.support.waiting import wait_for


def placed(kernels, layers, present, narrow=False):
    """A dispatcher whose members have got their experts."""
    membership = Membership([layer.shape.experts for layer in layers], len(present))
    dispatcher = Dispatcher(kernels, [layer.shape for layer in layers], membership, narrow)
    placer = Placer(membership, dispatcher)
    membership.set_speeds(dict.fromkeys(present, Speed()))  # so that none is measured
    for member in present:
        member.refresh()
        membership.add(member)
    wait_for(lambda: placer.placements)
    return dispatcher


class Loaded:
    """A model source of any kind, loaded as a router loads it."""

    def __init__(self, source, kernels=None, workers=1, limits=None):
        self.source, self.checkpoint, self.kernels = source, source.checkpoint, kernels or cpu_kernels()
        experts, self.layers = open_quantized(self.checkpoint, source.experts(), source.expert_format)
        self.requirements = requirements_of(source, 512)
        self.loaded = source.load(self.kernels)
        self.workers = [Worker(experts, self.layers, self.kernels, limits) for _ in range(workers)]
        local = [
            Member(f"w{n}", 0, "", "cpu", LocalLink(w.executor), w, RendezvousStore())
            for n, w in enumerate(self.workers)
        ]
        self.dispatcher = placed(self.kernels, self.layers, local, source.has_narrow_rows)
        self.membership = self.dispatcher.membership


class Parts(Loaded):
    def __init__(self, folder, kernels=None, workers=1, limits=None, quantize=None, mtp=False):
        source = (NativeSource if folder.is_dir() else GgufSource)(folder, quantize)
        super().__init__(source.with_mtp_head() if mtp else source, kernels, workers, limits)
        self.spec, self.decoder = self.source.spec, self.loaded.language

    def logits(self, tokens):
        sequence, blocks = Sequence(EngineRequest(tokens, 1)), blocks_for(len(tokens))
        sequence.blocks = sequence.window_blocks = list(range(blocks))
        buffers = InputBuffers(self.decoder, StepLimits(len(tokens), 1, len(tokens)))
        buffers.write(gathered := buffers.gather([Chunk(sequence, 0, len(tokens))]))
        step, _ = buffers.views(gathered)
        hidden = self.decoder.forward(
            step, self.decoder.new_states(PoolSizes(blocks, blocks, 1)), self.dispatcher
        )
        return self.kernels.download(self.decoder.logits(hidden))

    def engine(
        self,
        blocks=256,
        max_batch_tokens=512,
        running=64,
        window_blocks=None,
        slots=64,
        graphs=False,
        overlap=False,
    ):
        sizes = self.source.state_sizes()
        pools = PoolSizes(
            blocks, (window_blocks or blocks) if sizes.windowed else 0, slots if sizes.recurrent else 0
        )
        scheduler = Scheduler(
            StateManager.of(pools, blocks, sizes.window, max_batch_tokens), max_batch_tokens, running
        )
        limits = StepLimits(max_batch_tokens, running, blocks * BLOCK_TOKENS)
        runner = native_runner(self.decoder, pools, limits, self.dispatcher, graphs=graphs, overlap=overlap)
        return Engine(scheduler, runner, self.dispatcher)


def implied_requirements(folder, quantize=None):
    """As a dry run finds them before the weights are there."""
    return requirements_of(NativeSource(folder, quantize, has_weights=False), 512)


def generate(engine, requests):
    """Each request's outputs."""
    client, outputs = RequestStream(), [[] for _ in requests]
    for id, request in enumerate(requests):
        engine.start(client, id, request)
    while not all(own and own[-1].finish for own in outputs):
        engine.step()
        while not client.outputs.empty():
            for output in client.outputs.get():
                outputs[output.id].append(output)
    return outputs


def bits(outputs):
    """All that must not depend on how a request was run."""
    return [(output.token, output.score, output.prompt_scores, output.finish) for output in outputs]


def assert_same_answers(actual, expected, tolerance=1e-4):
    """Takes each request's outputs, which must have scores."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert [(one.token, one.finish, one.route) for one in ours] == [
            (one.token, one.finish, one.route) for one in theirs
        ]
        for one, other in zip(ours, theirs, strict=True):
            scores = [[score.logprob, *score.top_logprobs] for score in (one.score, other.score)]
            np.testing.assert_allclose(*scores, rtol=0, atol=tolerance)
