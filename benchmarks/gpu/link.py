"""Real nccl links to two other processes: right answers, a step's time, and a killed and a frozen worker."""

import faulthandler
import logging
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import threading
from pathlib import Path

import torch
from timing import DEVICE, REHEARSAL, report, wall_seconds

from expertd.links import rendezvous
from expertd.links.store import RendezvousStore
from expertd.router.cluster.member import Member
from expertd.router.cluster.placer import Placer
from expertd.router.engine.core import RequestStream
from expertd.router.engine.sequence import EngineRequest
from expertd.worker.worker import Worker
from expertd_kernels.triton import TritonKernels
from tests.support import graphs, models
from tests.support.engines import Parts, assert_same_answers, generate
from tests.support.exchange import join
from tests.support.kernels import REFERENCE
from tests.support.nccl import GlooAsNccl

TOKENS, STEPS = (4, 2) if REHEARSAL else (40, 200)
REQUESTS = [EngineRequest(models.random_tokens(0, 5), TOKENS, logprobs=3)]
GPUS = torch.cuda.device_count()
ROW = "Three workers over nccl, " + ("on one device" if GPUS < 3 else "on three GPUs")
if REHEARSAL:
    torch.distributed.ProcessGroupNCCL = GlooAsNccl
    graphs.install()


def store_over(pipe) -> RendezvousStore:
    """The servers carry a store over gRPC, which this host need not have."""
    store = RendezvousStore()

    def send() -> None:
        for entry in store.outgoing():
            pipe.send(entry)

    def receive() -> None:
        try:
            while True:
                store.deliver(*pipe.recv())
        except (EOFError, OSError):
            store.close("the other process ended")

    for carrier in (send, receive):
        threading.Thread(target=carrier, daemon=True).start()
    return store


def set_up(rank: int) -> TritonKernels:
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It then uses sockets."""
    fail_at_a_warning()
    if GPUS < 3:
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_IB_DISABLE="1")
    return TritonKernels(DEVICE if GPUS < 3 else f"cuda:{rank}")


def fail_at_a_warning() -> None:
    def look(record: logging.LogRecord) -> bool:
        if "falls back to eager" in record.getMessage():
            give_up(record.getMessage())
        return True

    for name in ("expertd.router", "expertd.worker"):
        logging.getLogger(name).addFilter(look)


def give_up(why: str) -> None:
    print(why, flush=True)
    faulthandler.dump_traceback()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(1)


def worker(rank: int, pipe, folder: Path) -> None:
    rendezvous.serve(store_over(pipe), Parts(folder, set_up(rank)).workers[0].executor, "127.0.0.1")


def exercise(parts: Parts, children: list, pipes: list) -> None:
    """The other processes hold every expert, so a worker here stands for each in the placement."""
    members = []
    for rank, store in enumerate(map(store_over, pipes), 1):
        link = rendezvous.connect("nccl", store, parts.dispatcher, "127.0.0.1")
        control = Worker(parts.checkpoint, parts.layers, parts.kernels)
        members.append(Member(f"far{rank}", 0, "", f"cuda:{rank}", link, control, store))
    join(parts, members)
    expected = generate(Parts(parts.source.path, REFERENCE).engine(), REQUESTS)

    for uses_graphs in (False, True):
        engine, client = parts.engine(graphs=uses_graphs), RequestStream()
        assert_same_answers(generate(engine, REQUESTS), expected)
        engine.start(client, 0, EngineRequest([5], STEPS))
        median = statistics.median(wall_seconds(engine.step) for _ in range(STEPS))
        report(
            ROW,
            f"a step of two tiny layers, graphs {'on' if uses_graphs else 'off'}",
            f"{median * 1e6:.0f} µs",
        )

    def lose(child, member: Member, how: signal.Signals) -> None:
        """The signal comes before the third step, whose graph then waits for the worker until the abort."""

        def step() -> None:
            if engine.steps == first + 2 and not member.store.reason:
                assert engine._runner._captured[engine._runner._exchange, (1, 128)].is_proven
                os.kill(child.pid, how)
                threading.Timer(1, member.store.close, ["no heartbeat"]).start()
            type(engine).step(engine)

        first, failovers, engine.step = engine.steps, parts.membership.failovers, step
        assert_same_answers(generate(engine, REQUESTS), expected)
        assert parts.membership.failovers == failovers + 1
        Placer(parts.membership, parts.dispatcher).rebalance()  # or the next step would not be one graph
        report(ROW, "a frozen worker" if how is signal.SIGSTOP else "a killed worker", "the same answer")

    for child, member, how in zip(children, members, (signal.SIGSTOP, signal.SIGKILL), strict=True):
        lose(child, member, how)


def main() -> None:
    context, kernels = multiprocessing.get_context("spawn"), set_up(0)
    watchdog = threading.Timer(300, give_up, ["the check has hung"])
    watchdog.daemon = True
    watchdog.start()
    with tempfile.TemporaryDirectory() as name:
        folder, children, pipes = models.save(models.build("granitemoe"), Path(name)), [], []
        for rank in (1, 2):
            ours, theirs = context.Pipe()
            children.append(context.Process(target=worker, args=(rank, theirs, folder)))
            children[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            exercise(Parts(folder, kernels), children, pipes)
        finally:
            for child in children:
                child.kill()
    sys.stdout.flush()
    os._exit(0)  # as the servers end: see `expertd.runtime.process`


if __name__ == "__main__":
    main()
