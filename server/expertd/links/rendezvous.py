"""Makes the two ends of a link. Only a torch.distributed link imports torch."""

import secrets
from collections.abc import Callable

from expertd.links import shm
from expertd.links.base import SUMS_OFFERED, Endpoint, Link, LinkError
from expertd.links.steps import STEPS_OFFERED, StepExecutor
from expertd.links.store import RendezvousStore

_GLOO_PROTOCOL = "parcels"  # what released versions call a gloo link in the store


def connect(kind: str, store: RendezvousStore, endpoint: Endpoint, host: str) -> Link:
    """Makes the router's end, which closing the store aborts. `host` is where the worker can reach it."""
    epoch = secrets.randbits(64)
    store.put(STEPS_OFFERED, b"")
    store.put("kind", (_GLOO_PROTOCOL if kind == "gloo" else kind).encode())
    store.put("epoch", str(epoch).encode())
    if kind == "shm":
        return shm.ShmLink(store, epoch, endpoint)
    from expertd.links import gloo, nccl

    return (gloo.GlooLink if kind == "gloo" else nccl.NcclLink)(store, epoch, endpoint, host)


def serve(
    store: RendezvousStore, executor: StepExecutor, host: str, is_only_link: Callable[[], bool] = lambda: True
) -> None:
    """Runs the worker's end until the link fails or the store closes, and then raises."""
    store.put(SUMS_OFFERED, b"")
    kind, epoch = store.get("kind").decode(), int(store.get("epoch"))
    if kind == "shm":
        shm.serve(store, epoch, executor)
    elif kind == _GLOO_PROTOCOL:
        from expertd.links import gloo

        gloo.serve(store, epoch, executor, host)
    elif kind == "nccl":
        from expertd.links import nccl

        nccl.serve(store, epoch, executor, host, is_only_link)
    else:
        raise LinkError(f"this worker has no link protocol named {kind}; upgrade the older of the two")
