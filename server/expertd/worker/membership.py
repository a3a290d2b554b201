"""A worker's calls to its routers. Each attempt has a new channel, so that names are resolved afresh."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence

import grpc

from expertd import rpc
from expertd.addresses import Address
from expertd.trust import Trust
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc

log = logging.getLogger("expertd.worker")
_RETRY_SECONDS = 0.25
_ANSWER_SECONDS = 10.0


def learn_model(
    routers: Sequence[Address], trust: Trust
) -> tuple[Address, model_pb2.Model, router_pb2.ExpertLayers]:
    """From the first router that answers."""
    turns, waiting = itertools.cycle(routers), rpc.Waiting(log, routers)
    while True:
        address = next(turns)
        with rpc.channel(address, trust) as channel:
            router = trust.sign(router_pb2_grpc.RouterStub(channel))
            try:
                model = router.GetModel(router_pb2.GetModelRequest(), timeout=_ANSWER_SECONDS)
                return address, model, router.GetExperts(router_pb2.GetExpertsRequest())
            except grpc.RpcError as error:
                waiting.note(address, error)
        time.sleep(_RETRY_SECONDS / len(routers))


def stay_member(
    address: Address,
    trust: Trust,
    request: Callable[[], router_pb2.JoinRequest],
    leaving: threading.Event,
    waiting: rpc.Waiting,
) -> None:
    """Joins again whenever the membership ends, until the worker is `leaving`. Raises as `waiting` does."""
    while not leaving.is_set():
        joined = False
        with rpc.channel(address, trust) as channel, contextlib.suppress(OSError):  # no name or route yet
            router = trust.sign(router_pb2_grpc.RouterStub(channel))
            try:
                router.GetModel(router_pb2.GetModelRequest(), timeout=_ANSWER_SECONDS)
                asked = request()
                for membership in router.Join(asked):
                    joined = True
                    waiting.reached(address)
                    message = "joined %s as %s, over %s; listening on %s"
                    log.info(message, address, membership.id, membership.link, asked.address)
            except grpc.RpcError as error:
                if joined:
                    log.info("left %s: %s", address, rpc.reason(error))
                else:
                    waiting.note(address, error)
        leaving.wait(_RETRY_SECONDS)
