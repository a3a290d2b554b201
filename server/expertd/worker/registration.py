"""Registers a worker with its routers. Each attempt has a new channel, so that names are resolved afresh."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence

import grpc

from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import RetryLog, describe_error, open_channel
from expertd.runtime.addresses import Address
from expertd.runtime.process import announce_answering
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc

log = logging.getLogger("expertd.worker")
_RETRY_SECONDS = 0.25
_RPC_TIMEOUT = 10.0


def learn_model(
    routers: Sequence[Address], auth: ClusterAuth
) -> tuple[Address, model_pb2.Model, router_pb2.ExpertLayers]:
    """Asks the first router that answers."""
    turns, waiting = itertools.cycle(routers), RetryLog(log, routers)
    while True:
        address = next(turns)
        with open_channel(address, auth) as channel:
            router = auth.sign(router_pb2_grpc.RouterStub(channel))
            try:
                model = router.GetModel(router_pb2.GetModelRequest(), timeout=_RPC_TIMEOUT)
                return address, model, router.GetExperts(router_pb2.GetExpertsRequest())
            except grpc.RpcError as error:
                waiting.note(address, error)
        time.sleep(_RETRY_SECONDS / len(routers))


def stay_member(
    address: Address,
    auth: ClusterAuth,
    request: Callable[[], router_pb2.JoinRequest],
    leaving: threading.Event,
    waiting: RetryLog,
) -> None:
    """Joins again whenever the membership ends, until the worker is `leaving`. Raises as `waiting` does."""
    while not leaving.is_set():
        joined = False
        with (
            open_channel(address, auth) as channel,
            contextlib.suppress(OSError),
        ):  # no name or route yet
            router = auth.sign(router_pb2_grpc.RouterStub(channel))
            try:
                router.GetModel(router_pb2.GetModelRequest(), timeout=_RPC_TIMEOUT)
                asked = request()
                for membership in router.Join(asked):
                    joined = True
                    waiting.reached(address)
                    announce_answering()
                    message = "joined %s as %s, over %s; listening on %s"
                    log.info(message, address, membership.id, membership.link, asked.address)
            except grpc.RpcError as error:
                if joined:
                    log.info("left %s: %s", address, describe_error(error))
                else:
                    waiting.note(address, error)
        leaving.wait(_RETRY_SECONDS)
