"""Carries a mailbox over the `OpenLink` call."""

import threading
from collections.abc import Iterator

import grpc

from expertd import rpc
from expertd.links.mailbox import Mailbox
from expertd_protos.worker_pb2 import Letter


def outgoing(mailbox: Mailbox) -> Iterator[Letter]:
    return (Letter(key=key, value=value) for key, value in mailbox.outgoing())


def receive(mailbox: Mailbox, letters: Iterator[Letter]) -> None:
    """Delivers the other end's letters on a new thread, and closes the mailbox when they end."""

    def run() -> None:
        try:
            for letter in letters:
                mailbox.deliver(letter.key, letter.value)
        except grpc.RpcError as error:
            mailbox.close(rpc.reason(error))
        mailbox.close("the other end closed the link")

    threading.Thread(target=run, name="mailbox", daemon=True).start()
