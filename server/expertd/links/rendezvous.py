"""Makes the two ends of a link. Only a torch.distributed link imports torch."""

import secrets

from expertd.links import shm
from expertd.links.base import Endpoint, Executor, Link, LinkError
from expertd.links.store import RendezvousStore


def connect(
    kind: str, store: RendezvousStore, endpoint: Endpoint, host: str, *, parcels: bool = True
) -> Link:
    """The router's end, which closing the store aborts. `host` is where the worker can reach it.

    `parcels` is whether the worker takes them.
    """
    epoch = secrets.randbits(64)
    kind = "parcels" if kind == "gloo" and parcels else kind
    store.put("kind", kind.encode())
    store.put("epoch", str(epoch).encode())
    link: Link
    if kind == "shm":
        link = shm.ShmLink(store, epoch, endpoint)
        store.on_close(link.abort)
    elif kind == "parcels":
        from expertd.links.gloo import GlooLink

        link = GlooLink(store, epoch, endpoint, host)
    else:
        from expertd.links.nccl import NcclLink

        link = NcclLink(store, epoch, endpoint, kind, host)
    return link


def serve(store: RendezvousStore, executor: Executor, host: str) -> None:
    """Runs the worker's end until the link fails or the store closes, and then raises."""
    kind, epoch = store.get("kind").decode(), int(store.get("epoch"))
    if kind == "shm":
        shm.serve(store, epoch, executor)
    elif kind == "parcels":
        from expertd.links import gloo

        gloo.serve(store, epoch, executor, host)
    elif kind in ("gloo", "nccl"):
        from expertd.links import nccl

        nccl.serve(store, epoch, executor, kind, host)
    else:
        raise LinkError(f"there is no link of kind {kind}")
