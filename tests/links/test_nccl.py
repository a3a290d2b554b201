"""Our side of the nccl link, with gloo standing in for NCCL. `make gpu-check` runs the real one."""

import contextlib
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from expertd.links import groups, rendezvous
from expertd.links.store import RendezvousStore
from expertd.router.cluster.member import Member
from expertd.runtime.errors import Unavailable
from tests.support.engines import Parts, placed
from tests.support.kernels import floats, triton_kernels


class StandIn:
    """Takes the arguments that torch's ProcessGroupNCCL declares."""

    @staticmethod
    def Options(is_high_priority_stream=False):
        return SimpleNamespace(config=SimpleNamespace(blocking=1))

    def __init__(self, store, rank, size, options):
        assert options.config.blocking == 0 and os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
        self.sent, self.aborted, self._meeting = [], False, (store, rank, size)

    def eager_connect_single_device(self, device):
        options = groups.ProcessGroupGloo._Options()
        options._devices = [groups.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = groups.ProcessGroupGloo(*self._meeting, options)
        self.recv = self._gloo.recv

    def send(self, tensors, peer, tag):
        self.sent.append(tuple(tensors[0].shape))
        return self._gloo.send(tensors, peer, tag)

    def abort(self):
        self.aborted = True


def carry(source, target):
    for letter in source.outgoing():
        target.deliver(*letter)
    target.close("the other end closed")


def test_rows_take_the_second_group_and_an_abort_fails_the_step(tiny, monkeypatch):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", StandIn, raising=False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(groups, "_nccl_groups", made := [])
    parts, ours, theirs = Parts(tiny, triton_kernels()), RendezvousStore(), RendezvousStore()

    def serve():
        with contextlib.suppress(RuntimeError):
            rendezvous.serve(theirs, parts.workers[0], "127.0.0.1")

    threads = [
        threading.Thread(target=carry, args=pair, daemon=True) for pair in [(ours, theirs), (theirs, ours)]
    ]
    threads.append(threading.Thread(target=serve, daemon=True))
    for thread in threads:
        thread.start()
    link = rendezvous.connect("nccl", ours, parts.dispatcher, "127.0.0.1")
    dispatcher, _ = placed(
        parts.kernels, parts.layers, [Member("far", 0, "", "cuda:1", link, parts.workers[0], ours)]
    )
    rng = np.random.default_rng(0)
    call = [
        torch.tensor(values)
        for values in (floats(rng, 2, 60), np.int32([[0, 5], [7, -1]]), floats(rng, 2, 2))
    ]

    assert dispatcher.submit(0, *call).result().equal(parts.dispatcher.submit(0, *call).result())
    dispatcher.confirm()
    assert sorted(group.sent for group in made) == [[(1,), (2, 60)], [(1,), (4, 60)]]

    dispatcher.submit(0, *call).result()
    ours.close("no heartbeat")  # on a GPU, the reply could still have been on its way
    with pytest.raises(Unavailable, match="no heartbeat"):
        dispatcher.confirm()
    for thread in threads:
        thread.join()
    assert [group.aborted for group in made] == [True, True]
