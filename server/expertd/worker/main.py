"""`expertd worker`: learns the model from a router, and stays a member of each until it has drained."""

import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from queue import Empty, SimpleQueue

from expertd.config.commands import WorkerConfig
from expertd.config.groups import MemoryConfig
from expertd.config.option import derive
from expertd.hardware.devices import Device, free_memory
from expertd.planner.plan import Role, WorkerLimits, plan
from expertd.planner.requirements import Requirements
from expertd.planner.slots import ExpertSizes
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import RetryLog
from expertd.rpc.server import RpcServer
from expertd.runtime.addresses import Address, bind, own_host_towards
from expertd.runtime.errors import ExpertdError
from expertd.runtime.process import DRAIN_SECONDS, Terminated
from expertd.weights.experts import ExpertLayer
from expertd.worker.expert_source import open_experts
from expertd.worker.registration import learn_model, stay_member
from expertd.worker.service import WorkerService
from expertd.worker.worker import Worker
from expertd_protos import model_pb2, router_pb2, worker_pb2_grpc

log = logging.getLogger("expertd.worker")
_SERVICE = "expertd.v1.Worker"
_POLL_SECONDS = 0.5
_FAREWELL_SECONDS = 2.0  # for routers to hear why it has failed
_SHUTDOWN_GRACE_SECONDS = 0.2


def main(config: WorkerConfig) -> None:
    device, auth = Device.select(config), ClusterAuth.of(config)
    kernels, location = device.load_kernels(), device.location()
    server = RpcServer(own, _SERVICE, auth) if (own := config.bind or config.advertise) else None
    first, model, layers = learn_model(config.join, auth)
    server = server or RpcServer(Address(_own_host(first, config.join), 0), _SERVICE, auth)
    checkpoint, experts, identity, supply = open_experts(config, auth, first, model, layers)
    worker = Worker.start(checkpoint, experts, kernels, _limits(config, device.name, model, experts), supply)

    fatal: SimpleQueue[Exception] = SimpleQueue()
    service = WorkerService(worker, None if server.address.is_wildcard else server.address.host, fatal.put)
    worker.watch(model.stall_timeout, service.has_router)
    worker_pb2_grpc.add_WorkerServicer_to_server(service, server.grpc)
    server.grpc.start()
    host = socket.gethostname()
    name = config.name or f"{host}-{secrets.token_hex(3)}"

    waiting = RetryLog(log, config.join)

    def be_member(router: Address) -> None:
        def request() -> router_pb2.JoinRequest:
            worker.executor.wait_for_calls()  # one that was dropped for a hung call would hang the next
            return router_pb2.JoinRequest(
                address=str(_advertised(server.address, config.advertise, router)),
                identity=identity,
                pid=os.getpid(),
                host=host,
                device=kernels.device,
                locality=location.locality,
                gpu=location.gpu,
                name=name,
                cores=sorted(location.cores),
                parcels=True,  # released routers choose their gloo protocol by this
            )

        try:
            stay_member(router, auth, request, service.stopping, waiting)
        except Exception as error:
            fatal.put(error)

    memberships = [
        threading.Thread(target=be_member, args=(one,), name="membership", daemon=True) for one in config.join
    ]
    for membership in memberships:
        membership.start()
    try:
        _serve(server, service, worker, fatal)
    except Terminated:
        _drain(server, service)
    except ExpertdError as error:
        service.fail(str(error))
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for membership in memberships:  # each ends once its router has heard
            membership.join(max(deadline - time.monotonic(), 0))
        raise
    finally:
        server.stop(_SHUTDOWN_GRACE_SECONDS)


def _serve(server: RpcServer, service: WorkerService, worker: Worker, fatal: SimpleQueue[Exception]) -> None:
    while True:
        server.set_serving(bool(service.routers.leader) and worker.is_warm)
        with contextlib.suppress(Empty):
            raise fatal.get(timeout=_POLL_SECONDS)


def _drain(server: RpcServer, service: WorkerService) -> None:
    """Each router ends its link once other workers are warm with this one's experts."""
    log.info("draining")
    server.set_serving(False)
    service.leave()
    deadline = time.monotonic() + DRAIN_SECONDS
    while service.routers.leader and time.monotonic() < deadline:
        time.sleep(0.05)


def _own_host(first: Address, routers: Sequence[Address]) -> str:
    """An address that every router can reach, so one off loopback if any router is."""
    hosts = [own_host_towards(first)]
    for router in routers:
        with contextlib.suppress(OSError):
            hosts.append(own_host_towards(router))
    return min(hosts, key=lambda host: Address(host, 0).is_loopback())


def _advertised(listening: Address, advertise: Address | None, router: Address) -> Address:
    bind(Address(listening.host, 0), listen=False).close()  # raises if this host has lost that address
    if advertise:
        return Address(advertise.host, advertise.port or listening.port)
    return Address(own_host_towards(router), listening.port) if listening.is_wildcard else listening


def _limits(
    config: WorkerConfig, device: str, model: model_pb2.Model, layers: Sequence[ExpertLayer]
) -> WorkerLimits:
    """A worker that no supervisor started takes its device for its own, and may be sent any expert."""
    if config.index is not None:
        planned = model.seats[config.index]
        return WorkerLimits(
            planned.expert_memory or None,
            planned.host_memory,
            config.idle_offload,
            config.threads,
            len(model.seats),
        )
    requirements = Requirements(ExpertSizes.of(layers), model.worker_scratch)
    links = 0 if device == "cpu" else len(config.join)
    roles = [Role("worker", device, experts=requirements.experts.count, nccl_links=links)]
    (own,) = plan(requirements, roles, free_memory([device]), derive(MemoryConfig, config)).budgets
    return WorkerLimits(own.experts, own.host_memory, config.idle_offload, config.threads)
