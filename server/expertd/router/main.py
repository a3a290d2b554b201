"""`expertd router`: loads a model's dense weights, and serves it with the workers that join."""

import gc
import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from expertd.hardware.devices import Device, free_memory
from expertd.hardware.topology import HostState, Location, has_local_worker, worker_name
from expertd.layers.settings import SettingOverrides
from expertd.links.local import LocalLink
from expertd.links.store import RendezvousStore
from expertd.models import locate
from expertd.planner import plan
from expertd.planner.plan import MemoryConfig, Role, WorkerLimits
from expertd.planner.requirements import Requirements
from expertd.router.cluster.admission import Admission
from expertd.router.cluster.member import LocalWorker, Member
from expertd.router.cluster.membership import Membership
from expertd.router.cluster.placer import Placer, PlacerSettings
from expertd.router.codec import GENERATION_VERSION, encode_layer
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.engine.layer_batcher import LayerBatcher
from expertd.router.loop import EngineLoop
from expertd.router.served import open_source
from expertd.router.service import RouterService
from expertd.rpc import wire
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.server import RpcServer
from expertd.runtime.addresses import Address
from expertd.runtime.process import DRAIN_SECONDS
from expertd.weights import hub
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertLayer
from expertd.weights.quantized_cache import open_quantized
from expertd_kernels import Format, Kernels
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc

log = logging.getLogger("expertd.router")
_SHUTDOWN_GRACE_SECONDS = 1.0  # for the last outputs to reach the front ends

MakeWorker = Callable[[Checkpoint, Sequence[ExpertLayer], Kernels, WorkerLimits], LocalWorker]


@dataclass(frozen=True)
class RouterOptions:
    model: str
    revision: str | None
    model_backend: str  # auto, native or transformers
    quantize: Format | None
    model_path: Path | None
    given: SettingOverrides
    listen: Address
    workers: int
    link: str
    memory: MemoryConfig
    idle_offload: float
    failover_wait: float
    host: HostState | None  # from a supervisor, whose whole server this router plans for
    max_batch_tokens: int
    backend: Device
    replicas: float | None
    rebalance: float
    auth: ClusterAuth


def main(options: RouterOptions, make_local_worker: MakeWorker) -> None:
    server = RpcServer(options.listen, "expertd.v1.Router", options.auth)
    id, location = f"{time.time_ns() // 10**6:012x}-{secrets.token_hex(2)}", options.backend.location()
    folder = options.model_path or locate.locate(
        options.model, options.revision, options.model_backend, options.quantize
    )
    source = open_source(
        folder, options.given, options.max_batch_tokens, options.model_backend, options.quantize
    )
    checkpoint, layers, requirements = source.checkpoint, source.experts, source.requirements
    local = has_local_worker(options.backend.device, options.workers)
    (own, *others), kv = _plan_memory(options, requirements, local)

    kernels = options.backend.load()
    members = Membership([layer.shape.experts for layer in layers], options.workers + local)
    members.listeners.append(lambda: server.set_serving(not members.unready_reason()))
    loop = EngineLoop(members.unready_reason, options.failover_wait)
    dispatcher = Dispatcher(kernels, [layer.shape for layer in layers], members)
    placer = Placer(members, dispatcher, PlacerSettings(id, requirements.expert, options.replicas))
    loaded, batcher = source.load(dispatcher, kv, loop.wake), LayerBatcher(kernels, dispatcher, loop.wake)
    language = loaded.language
    loop.workloads = [language.engine, batcher] if language else [batcher]
    if local:
        limits = WorkerLimits(own.experts, own.pinned, options.idle_offload)
        member = _local_member(
            make_local_worker(*open_quantized(checkpoint, layers, options.quantize), kernels, limits),
            location,
            options,
        )
        member.store.on_close(lambda: loop.fail(f"the router's own worker failed: {member.store.reason}"))
        members.add(member)

    model = model_pb2.Model(
        name=options.model,
        revision=hub.revision_of(folder),
        folder=str(folder.resolve()),
        identity=wire.identity(checkpoint, source.settings, options.quantize),
        vocab_size=language.spec.vocab_size if language else 0,
        max_model_len=language.max_model_len if language else 0,
        layers=map(encode_layer, loaded.layers),
        worker_scratch=requirements.worker_scratch,
        seats=[model_pb2.Seat(expert_memory=one.experts, host_memory=one.pinned) for one in others[:-1]],
        generation_version=GENERATION_VERSION,
    )
    service = RouterService(
        model=model,
        language=language,
        layers={layer.name: layer for layer in loaded.layers},
        experts=router_pb2.ExpertLayers(layers=wire.encode_layers(layers)),
        device=kernels.device,
        loop=loop,
        batcher=batcher,
        members=members,
        placer=placer,
        admission=Admission(
            id,
            members,
            dispatcher,
            checkpoint,
            model.identity,
            location,
            options.link,
            options.auth,
            lambda: loop.idle,
        ),
    )
    router_pb2_grpc.add_RouterServicer_to_server(service, server.grpc)
    gc.freeze()  # so that no later collection walks the libraries
    server.grpc.start()
    log.info(
        "listening on %s, with %s",
        server.address,
        f"a context of {kv.max_model_len} tokens" if kv else ", ".join(service.layers),
    )
    if options.rebalance:
        threading.Thread(target=placer.rebalance_forever, args=(options.rebalance,), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: loop.drain(0 if loop.draining else DRAIN_SECONDS))
    try:
        loop.run()
        service.close_streams()
    finally:
        members.close()
        server.stop(_SHUTDOWN_GRACE_SECONDS if loop.draining else None)


def _plan_memory(options: RouterOptions, requirements: Requirements, local: bool) -> plan.MemoryPlan:
    if options.host:
        roles = plan.roles_of(options.host.layout, requirements.experts, options.link)
        return plan.plan(requirements, roles, options.host.free, options.memory)
    device, share = options.backend.device, -(-requirements.experts // (options.workers + 1)) * local
    return plan.plan(
        requirements, [Role("router", device, True, share)], free_memory([device]), options.memory
    )


def _local_member(worker: LocalWorker, location: Location, options: RouterOptions) -> Member:
    host, pid = socket.gethostname(), os.getpid()
    name = worker_name(0) if options.host else f"{host}-{pid}"
    member = Member(
        name,
        pid,
        host,
        worker.kernels.device,
        LocalLink(worker),
        worker,
        RendezvousStore(),
        location.processor,
    )
    member.refresh()
    return member
