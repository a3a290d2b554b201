"""Tokens/s of the engine and a local worker on a generated model, with graphs and without. No HTTP."""

import argparse
import gc
import json
import math
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from generated import LONG_PROMPT, MODELS, STREAMS, WORKLOADS, Generated, Workload, deepened, expert_bytes
from timing import DEVICE, REHEARSAL, CardLimits, report, wall_seconds
from torch.profiler import ProfilerActivity, profile

from expertd.router.engine.core import Engine, RequestStream
from expertd.router.engine.sequence import EngineRequest
from expertd.weights.gguf import container
from expertd.weights.gguf.header import GgufHeader, read_header
from expertd_kernels import BLOCK_TOKENS
from expertd_kernels.triton import TritonKernels
from tests.support import graphs as recorded
from tests.support.engines import Parts

SETTLING = 1 if REHEARSAL else 4  # steps before the timed ones, in which a graph is checked
rng = np.random.default_rng(0)


class Streams:
    """A workload's requests, open until the block ends."""

    def __init__(self, engine: Engine, workload: Workload, vocabulary: int) -> None:
        self._engine, self._client, self._count = engine, RequestStream(), workload.streams
        tokens = 2 * SETTLING + workload.steps + 2 if workload.steps else 1
        for id, prompt in enumerate(workload.prompts(rng, vocabulary)):
            engine.start(self._client, id, EngineRequest(prompt, tokens))

    def advance(self, tokens: int) -> None:
        """Steps until each stream has delivered that many more."""
        awaited = tokens * self._count
        while awaited > 0:
            assert not self._engine.idle, "the streams ended early"
            self._engine.step()
            while not self._client.outputs.empty():
                outputs = self._client.outputs.get()
                assert not any(output.error for output in outputs), outputs
                awaited -= len(outputs)

    def __enter__(self) -> "Streams":
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.leave(self._client)
        self._engine.step()


def tokens_per_second(engine: Engine, workload: Workload, vocabulary: int) -> float:
    with Streams(engine, workload, vocabulary) as streams:
        if not workload.steps:
            return workload.prompt / wall_seconds(lambda: streams.advance(1))
        streams.advance(SETTLING)
        return workload.streams * workload.steps / wall_seconds(lambda: streams.advance(workload.steps))


def one_step(engine: Engine, workload: Workload, vocabulary: int) -> str:
    """Prints the time that the card spends on each kernel, by the size of its grid, and gives the total."""
    with Streams(engine, workload, vocabulary) as streams:
        streams.advance(SETTLING if workload.steps else 0)
        with profile(activities=[ProfilerActivity.CPU if REHEARSAL else ProfilerActivity.CUDA]) as trace:
            engine.step()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        trace.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    times = defaultdict(list)
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            name = event["name"].removeprefix("void ").replace("at::native::", "")
            times[f"{event['args'].get('grid', '')} {name}"].append(event["dur"])
    assert times or REHEARSAL, "the profiler saw no work on the card"
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))[:24]:
        print(f"{sum(each):9,.0f} µs = {len(each):3} x {sum(each) / len(each):7.1f}  {name:.120}")
    return f"{sum(map(len, times.values())):,} kernels and copies, {sum(map(sum, times.values())):,.0f} µs"


def limit(header: GgufHeader, workload: Workload, card: CardLimits) -> float:
    """The tokens/s at which the card could read or multiply the weights alone, if routing is uniform."""
    keys = {key.partition(".")[2]: value for key, value in header.metadata.items()}
    chosen = keys["expert_used_count"] / keys["expert_count"]
    rows = workload.streams if workload.steps else workload.prompt
    nbytes = operations = 0.0
    for name, tensor in header.tensors.items():
        share = 0 if name.startswith("token_embd") else chosen if "_exps" in name else 1
        nbytes += tensor.nbytes * (1 - (1 - share) ** rows)
        operations += 2 * math.prod(tensor.shape) * share * (rows if "blk." in name else workload.streams)
    return rows / card.least_seconds(nbytes, operations)


def measure(generated: Generated, layers: int) -> None:
    card = CardLimits.measure()
    path, vocabulary = generated.path(), generated.model.vocabulary
    torch.cuda.empty_cache()
    with mock.patch.object(container, "read_header", lambda *a, **k: deepened(read_header(*a, **k), layers)):
        header = container.read_headers(path)
        parts = Parts(path, TritonKernels(DEVICE))
    assert parts.workers[0].stats().resident_bytes >= expert_bytes(header), "some experts are not resident"

    def new_engine(graphs: bool) -> Engine:
        gc.collect()  # which frees the last one's caches
        blocks = 2 * LONG_PROMPT // BLOCK_TOKENS + 2
        return parts.engine(blocks, LONG_PROMPT, running=STREAMS, slots=3 * STREAMS, graphs=graphs)

    for column, graphs in [("expertd", True), ("Graphs off", False)]:
        engine = new_engine(graphs)
        for workload in WORKLOADS:
            row = generated.row(layers, f"{workload.name}, tokens/s")
            rates = [tokens_per_second(engine, workload, vocabulary) for _ in range(1 if REHEARSAL else 2)]
            report(row, column, f"{rates[-1]:,.0f}")
            report(row, "The card's limit", f"{limit(header, workload, card):,.0f}")
        del engine
    # The profiler comes last, since launches stay slower once it has run.
    engine = new_engine(graphs=False)
    for workload in WORKLOADS:
        work = one_step(engine, workload, vocabulary)
        report(generated.row(layers, f"the GPU's work for a step of {workload.name}"), "Graphs off", work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument(
        "--shallow", action="store_true", help="only the stored layers, to compile the kernels"
    )
    options = parser.parse_args()
    if REHEARSAL:
        recorded.install()
    generated = MODELS[options.model]
    layers = generated.stored_layers if options.shallow else generated.layers_that_fit()
    measure(generated, layers)
    print(f"{layers} layers")
