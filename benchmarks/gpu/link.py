"""A real nccl link between two processes: right results, its round trip, and an abort that we survive."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
from timing import DEVICE, REHEARSAL

from expertd.links import nccl, rendezvous
from expertd.links.base import LinkError
from expertd.links.store import RendezvousStore
from expertd_kernels import Share
from expertd_kernels.triton import TritonKernels
from tests.support import models
from tests.support.engines import Parts
from tests.support.nccl import GlooAsNccl

ROWS, TRIPS = ((1, 40), 2) if REHEARSAL else ((1, 40, 100_000), 500)
FATAL_ROWS = 7
ONE_GPU = torch.cuda.device_count() < 2
if REHEARSAL:
    torch.distributed.ProcessGroupNCCL = GlooAsNccl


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


def pose_as_host(name: str) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It then uses sockets."""
    if ONE_GPU:
        os.environ.update(NCCL_HOSTID=name, NCCL_IB_DISABLE="1")


def worker(pipe, folder: Path) -> None:
    pose_as_host("worker")
    parts = Parts(folder, TritonKernels(DEVICE if ONE_GPU else "cuda:1"))
    send_rows = nccl._NcclEnd.send_rows

    def freeze_before_the_rows(end, rows):
        """The hard case: the router has the header, and its device is waiting for the rest."""
        if len(rows) == FATAL_ROWS:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGSTOP)
        return send_rows(end, rows)

    nccl._NcclEnd.send_rows = freeze_before_the_rows
    rendezvous.serve(store_over(pipe), parts.workers[0].executor, "127.0.0.1")


def exercise(parts: Parts, store: RendezvousStore) -> None:
    link = rendezvous.connect("nccl", store, parts.dispatcher, "127.0.0.1")
    kernels = parts.kernels

    def share(rows: int) -> Share:
        return Share(torch.randn(rows, 60, device=DEVICE), np.int32([range(rows), np.arange(rows) % 8]))

    def trip(work: Share) -> float:
        began = time.perf_counter()
        link.post(0, work)
        kernels.download(link.collect())
        return time.perf_counter() - began

    for work in map(share, ROWS):
        link.post(0, work)
        torch.testing.assert_close(link.collect(), parts.workers[0].executor.compute(0, work))
    work = share(1)
    median = statistics.median(trip(work) for _ in range(TRIPS))
    print(f"nccl on {'one device' if ONE_GPU else 'two GPUs'}: right results; {median * 1e6:.0f} µs a trip")

    threading.Timer(3, store.close, ["no heartbeat"]).start()
    began = time.perf_counter()
    with contextlib.suppress(LinkError):  # over NCCL it returns garbage, which `Failover` catches
        trip(share(FATAL_ROWS))
    assert store.reason, "a frozen worker answered"
    kernels.download(parts.workers[0].executor.compute(0, work))
    print(f"Aborted a frozen link, and computed again {time.perf_counter() - began - 3:.2f} s later")


def main() -> None:
    pose_as_host("router")
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as name:
        folder = models.save(models.build("granitemoe"), Path(name))
        child = context.Process(target=worker, args=(theirs, folder))
        child.start()
        theirs.close()

        def give_up() -> None:
            faulthandler.dump_traceback()
            child.kill()
            os._exit(1)

        watchdog = threading.Timer(180, give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            exercise(Parts(folder, TritonKernels(DEVICE)), store_over(ours))
        finally:
            child.kill()
    sys.stdout.flush()
    os._exit(0)  # as the servers end: see `expertd.runtime.process`


if __name__ == "__main__":
    main()
