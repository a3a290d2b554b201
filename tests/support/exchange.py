"""A router with its own worker, and others in threads behind nccl links, with gloo in NCCL's place."""

import contextlib
import os
import threading

import torch

from expertd.links import process_groups, rendezvous
from expertd.links.base import LinkError
from expertd.links.local import LocalLink
from expertd.links.store import RendezvousStore
from expertd.router.cluster.member import Member
from expertd.worker.worker import Worker
from tests.support.engines import placed
from tests.support.nccl import GlooAsNccl


def stand_in_for_nccl(monkeypatch):
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", GlooAsNccl, raising=False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(process_groups, "_nccl_groups", [])


def _carry(source, target, lost_keys):
    for key, value in source.outgoing():
        if key not in lost_keys:
            target.deliver(key, value)
    target.close("the other end closed")


class Remote:
    """`lost_keys` never reach the other end's store, as if a released version had not put them."""

    def __init__(self, parts, name, limits=None, is_only_link=lambda: True, lost_keys=()):
        self.worker, self.store = (
            Worker(parts.checkpoint, parts.layers, parts.kernels, limits),
            RendezvousStore(),
        )
        ours = RendezvousStore()

        def serve():
            with contextlib.suppress(RuntimeError, LinkError):
                rendezvous.serve(self.store, self.worker.executor, "127.0.0.1", is_only_link)
            self.store.close("its link ended")

        self.thread = threading.Thread(target=serve, name=name, daemon=True)
        self.thread.start()
        for stores in [(ours, self.store), (self.store, ours)]:
            threading.Thread(target=_carry, args=(*stores, lost_keys), daemon=True).start()
        link = rendezvous.connect("nccl", ours, parts.dispatcher, "127.0.0.1")
        self.member = Member(name, 0, "", "cuda:1", link, self.worker, ours)
        self.router_group = link._end.rows._group
        self.group = next(g for g in reversed(process_groups._nccl_groups) if g.rank == process_groups.WORKER)


def join(parts, members):
    """Gives `parts` these remote workers, beside a new one of its own."""
    own = Worker(parts.checkpoint, parts.layers, parts.kernels)
    local = Member("own", 0, "", "cuda:0", LocalLink(own.executor), own, RendezvousStore())
    parts.workers = [own, *(member.control for member in members)]
    parts.dispatcher = placed(parts.kernels, parts.layers, [local, *members])
    parts.membership = parts.dispatcher.membership


@contextlib.contextmanager
def cluster(parts, count, **options):
    remotes = [Remote(parts, f"far{n}", **options) for n in range(count)]
    join(parts, [remote.member for remote in remotes])
    try:
        yield remotes
    finally:
        parts.membership.close()
        for remote in remotes:
            remote.thread.join()
