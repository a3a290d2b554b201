"""The engine and a local worker on a generated model of Granite 1B's sizes. No HTTP is involved."""

import itertools
import tempfile
import time
from pathlib import Path

import torch
from timing import DEVICE, REHEARSAL
from torch.profiler import ProfilerActivity, profile

from expertd.router.engine.core import RequestStream
from expertd.router.engine.sequence import EngineRequest
from expertd.router.engine.warmup import warm_up
from expertd_kernels.triton import TritonKernels
from tests.support import models
from tests.support.engines import Parts

GRANITE = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 1 / 64,
}
SIZES, STREAMS, PROMPT, STEPS = ({}, (1, 2), 8, 1) if REHEARSAL else (GRANITE, (1, 16, 256), 512, 100)
seeds = itertools.count()


def decoding(parts: Parts, streams: int, prompt: int):
    """An engine whose streams have their first token, and the seconds that took."""
    engine, client = (
        parts.engine(blocks=streams * (prompt + STEPS + 32) // 16, max_batch_tokens=4096, running=streams),
        RequestStream(),
    )
    for id in range(streams):
        engine.start(client, id, EngineRequest(models.random_tokens(next(seeds), prompt), STEPS + 9))
    return engine, steps(engine, client, 1), client


def steps(engine, client: RequestStream, count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        engine.step()
        if errors := [output.error for output in client.outputs.get_nowait() if output.error]:
            raise RuntimeError(errors[0])
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        parts = Parts(
            models.save(models.build("granitemoe", **SIZES).bfloat16(), Path(folder)), TritonKernels(DEVICE)
        )
    warm_up(parts.decoder, 64 if REHEARSAL else 4096)
    decoding(parts, 1, PROMPT)
    print(f"Prefill of {PROMPT} tokens: {PROMPT / decoding(parts, 1, PROMPT)[1]:.0f} tokens/s")
    for streams in STREAMS:
        engine, _, client = decoding(parts, streams, 8)
        print(f"Decode, {streams} streams: {streams * STEPS / steps(engine, client, STEPS):.0f} tokens/s")

    engine, _, client = decoding(parts, 1, 8)
    with profile(activities=[ProfilerActivity.CPU if REHEARSAL else ProfilerActivity.CUDA]) as trace:
        steps(engine, client, 1)
    on_device = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    busy = sum(event.time_range.elapsed_us() for event in on_device)
    print(f"One token: {len(on_device)} launches and copies, with the GPU busy for {busy:.0f} µs")


if __name__ == "__main__":
    main()
