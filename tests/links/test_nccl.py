"""Our side of the nccl link, with gloo standing in for NCCL. `make gpu-check` runs the real one."""

import contextlib
import os
import threading

import numpy as np
import pytest
import torch

from expertd.links import process_groups, rendezvous
from expertd.links.store import RendezvousStore
from expertd.router.cluster.member import Member
from expertd.router.dispatch.failover import Failover
from expertd.runtime.errors import WorkerLost
from tests.support.engines import Parts, placed
from tests.support.kernels import floats, triton_kernels
from tests.support.nccl import GlooAsNccl


def carry(source, target):
    for entry in source.outgoing():
        target.deliver(*entry)
    target.close("the other end closed")


def test_rows_take_the_second_group_and_an_abort_fails_the_step(tiny, monkeypatch):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", GlooAsNccl, raising=False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(process_groups, "_nccl_groups", made := [])
    parts, ours, theirs = Parts(tiny, triton_kernels()), RendezvousStore(), RendezvousStore()

    def serve():
        with contextlib.suppress(RuntimeError):
            rendezvous.serve(theirs, parts.workers[0].executor, "127.0.0.1")

    threads = [
        threading.Thread(target=carry, args=pair, daemon=True) for pair in [(ours, theirs), (theirs, ours)]
    ]
    threads.append(threading.Thread(target=serve, daemon=True))
    for thread in threads:
        thread.start()
    link = rendezvous.connect("nccl", ours, parts.dispatcher, "127.0.0.1")
    dispatcher = placed(
        parts.kernels, parts.layers, [Member("far", 0, "", "cuda:1", link, parts.workers[0], ours)]
    )
    rng = np.random.default_rng(0)
    call = [
        torch.tensor(values)
        for values in (floats(rng, 2, 60), np.int32([[0, 5], [7, -1]]), floats(rng, 2, 2))
    ]

    failover = Failover(dispatcher)
    with failover.attempt() as experts:
        assert experts.submit(0, *call).result().equal(parts.dispatcher.submit(0, *call).result())
    assert sorted(group.sent for group in made) == [[(1,), (2, 60)], [(1,), (4, 60)]]

    with pytest.raises(WorkerLost, match="no heartbeat"), failover.attempt() as experts:
        experts.submit(0, *call).result()
        ours.close("no heartbeat")  # on a GPU, the reply could still have been on its way
    for thread in threads:
        thread.join()
    assert [group.aborted for group in made] == [True, True]
