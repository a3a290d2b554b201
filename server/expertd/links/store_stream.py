"""Carries a store over the `OpenLink` call."""

import threading
from collections.abc import Iterator

import grpc

from expertd.links.store import RendezvousStore
from expertd.rpc.channels import describe_error
from expertd_protos.worker_pb2 import Letter


def outgoing(store: RendezvousStore) -> Iterator[Letter]:
    return (Letter(key=key, value=value) for key, value in store.outgoing())


def receive(store: RendezvousStore, entries: Iterator[Letter]) -> None:
    """Delivers the other end's entries on a new thread, and closes the store when they end."""

    def run() -> None:
        try:
            for entry in entries:
                store.deliver(entry.key, entry.value)
        except grpc.RpcError as error:
            store.close(describe_error(error))
        store.close("the other end closed the link")

    threading.Thread(target=run, name="store", daemon=True).start()
