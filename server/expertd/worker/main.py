"""`expertd worker`: learns the model from a router, and stays a member of it."""

import logging
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import grpc

from expertd import rpc, wire
from expertd.addresses import Address, own_host_towards
from expertd.backends import Backend, free_memory
from expertd.errors import ExpertdError
from expertd.memory import Limits, Role, Wishes, plan
from expertd.models import hub
from expertd.models.checkpoint import Checkpoint
from expertd.models.experts import ExpertLayer, slot_bytes
from expertd.models.needs import Needs
from expertd.worker.service import WorkerService
from expertd.worker.worker import Worker
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc, worker_pb2_grpc

log = logging.getLogger("expertd.worker")
_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class WorkerOptions:
    join: Address
    model_path: Path | None
    backend: Backend
    seat: int | None  # among a supervisor's workers
    wishes: Wishes
    idle_offload: float


def main(options: WorkerOptions) -> None:
    router = router_pb2_grpc.RouterStub(rpc.channel(options.join))
    kernels, site = options.backend.load(), options.backend.site()
    model, layers = _learn_model(router, options.join)
    checkpoint = Checkpoint(_find_folder(model, options.model_path))
    identity = wire.identity(checkpoint)
    if difference := wire.difference(model.identity, identity):  # the byte ranges would mean nothing
        raise ExpertdError(f"cannot join {options.join}: {difference}")
    experts = wire.decode_layers(layers.layers)
    worker = Worker.start(checkpoint, experts, kernels, _limits(options, model, experts))

    fatal: list[ExpertdError] = []
    server = rpc.Server(Address(own_host_towards(options.join), 0), "expertd.v1.Worker")
    worker_pb2_grpc.add_WorkerServicer_to_server(
        WorkerService(worker, server.address.host, fatal.append), server.grpc
    )
    server.grpc.start()
    server.set_serving(True)
    request = router_pb2.JoinRequest(
        address=str(server.address),
        identity=identity,
        pid=os.getpid(),
        host=socket.gethostname(),
        device=worker.kernels.device,
        locality=site.locality,
        gpu=site.gpu,
    )
    try:
        while not fatal:
            _be_member(router, options.join, request)
        raise fatal[0]
    finally:
        server.stop()


def _learn_model(
    router: router_pb2_grpc.RouterStub, address: Address
) -> tuple[model_pb2.Model, router_pb2.ExpertLayers]:
    waiting = rpc.Waiting(log, address)
    while True:
        try:
            model = router.GetModel(router_pb2.GetModelRequest())
            return model, router.GetExperts(router_pb2.GetExpertsRequest())
        except grpc.RpcError as error:
            waiting.note(error)
            time.sleep(_RETRY_SECONDS)


def _limits(options: WorkerOptions, model: model_pb2.Model, layers: list[ExpertLayer]) -> Limits:
    """A worker that no supervisor started takes its device for its own, and may be sent any expert."""
    if options.seat is not None:
        seat = model.seats[options.seat]
        return Limits(seat.expert_memory or None, seat.host_memory, options.idle_offload)
    needs = Needs(sum(len(layer.experts) for layer in layers), slot_bytes(layers), model.worker_scratch)
    role = Role("worker", options.backend.device, experts=needs.experts)
    (own,) = plan(needs, [role], free_memory([role.device]), options.wishes).allotments
    return Limits(own.experts, own.pinned, options.idle_offload)


def _find_folder(model: model_pb2.Model, given: Path | None) -> Path:
    if given:
        return given
    if Path(model.folder).is_dir():
        return Path(model.folder)
    if model.revision:
        return hub.locate(model.name, model.revision)
    raise ExpertdError(
        f"the router's folder {model.folder} is missing; restore it, or give `expertd worker` --model-path"
    )


def _be_member(router: router_pb2_grpc.RouterStub, address: Address, request: router_pb2.JoinRequest) -> None:
    """Returns when the membership ends."""
    member = False
    try:
        for membership in router.Join(request, wait_for_ready=True):
            member = True
            log.info(
                "joined %s as %s, over %s; listening on %s",
                address,
                membership.id,
                membership.link,
                request.address,
            )
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
            raise ExpertdError(f"cannot join {address}: {rpc.reason(error)}") from error
        log.info("%s %s: %s", "left" if member else "could not join", address, rpc.reason(error))
    time.sleep(_RETRY_SECONDS)
