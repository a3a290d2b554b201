"""Checks a GPU router's kernels on its model, before the KV cache and the experts take their memory."""

from typing import TYPE_CHECKING

from expertd.hardware.kernel_check import bench_for, checking
from expertd.models.decoder import Decoder
from expertd.models.source import LoadedModel, ModelSource
from expertd.models.sublayers.feed_forward import Moe
from expertd.router.engine.warmup import run_steps
from expertd_kernels import BLOCK_TOKENS, Kernels

if TYPE_CHECKING:
    from expertd_kernels.self_check import Bench


def load_model(source: ModelSource, kernels: Kernels) -> LoadedModel:
    bench = bench_for(kernels)
    return load_checked(source, bench) if bench else source.load(kernels)


def load_checked(source: ModelSource, bench: "Bench") -> LoadedModel:
    from expertd_kernels.self_check import Recording, check_exchange, check_sampling

    recording = Recording(bench)
    with recording.watching():
        loaded = source.load(bench.kernels)
    if isinstance(decoder := loaded.language, Decoder):
        with checking(bench):
            # These come first, since a step would crash on a wrong token or slot.
            check_sampling(bench, source.vocab_size)
            for body in decoder.spec.bodies:
                if isinstance(body, Moe):
                    check_exchange(bench, body.shape, body.top_k)
            with recording.watching():
                run_steps(decoder, BLOCK_TOKENS)
            recording.check()
    return loaded
