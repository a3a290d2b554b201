"""Makes the two ends of a link. Only a torch.distributed link imports torch."""

import secrets

from expertd.links import shm
from expertd.links.base import Computer, Link, LinkError, Side
from expertd.links.mailbox import Mailbox


def connect(kind: str, mailbox: Mailbox, side: Side, host: str, *, parcels: bool = True) -> Link:
    """The router's end, which closing the mailbox aborts. `host` is where the worker can reach it.

    `parcels` is whether the worker takes them.
    """
    epoch = secrets.randbits(64)
    kind = "parcels" if kind == "gloo" and parcels else kind
    mailbox.put("kind", kind.encode())
    mailbox.put("epoch", str(epoch).encode())
    link: Link
    if kind == "shm":
        link = shm.ShmLink(mailbox, epoch, side)
        mailbox.on_close(link.abort)
    elif kind == "parcels":
        from expertd.links.parcels import ParcelLink

        link = ParcelLink(mailbox, epoch, side, host)
    else:
        from expertd.links.distributed import DistributedLink

        link = DistributedLink(mailbox, epoch, side, kind, host)
    return link


def serve(mailbox: Mailbox, computer: Computer, host: str) -> None:
    """Runs the worker's end until the link fails or the mailbox closes, and then raises."""
    kind, epoch = mailbox.get("kind").decode(), int(mailbox.get("epoch"))
    if kind == "shm":
        shm.serve(mailbox, epoch, computer)
    elif kind == "parcels":
        from expertd.links import parcels

        parcels.serve(mailbox, epoch, computer, host)
    elif kind in ("gloo", "nccl"):
        from expertd.links import distributed

        distributed.serve(mailbox, epoch, computer, kind, host)
    else:
        raise LinkError(f"there is no link of kind {kind}")
