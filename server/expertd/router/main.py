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

from expertd.config.commands import RouterConfig
from expertd.config.values import AutoChoice
from expertd.hardware.devices import Device, free_memory
from expertd.hardware.topology import HostState, Location, has_local_worker, worker_name
from expertd.links.local import LocalLink
from expertd.links.store import RendezvousStore
from expertd.models.locate import locate, open_source, within
from expertd.planner.mtp_plan import plan_model
from expertd.planner.plan import MemoryPlan, Role, WorkerLimits, kv_budget, plan, roles_of, uses_nccl
from expertd.planner.requirements import Requirements
from expertd.router.cluster.admission import Admission
from expertd.router.cluster.member import LocalWorker, Member
from expertd.router.cluster.membership import Membership
from expertd.router.cluster.placer import Placer, PlacerConfig
from expertd.router.cluster.stalls import Stalls
from expertd.router.codec import encode_layer
from expertd.router.dispatch.dispatcher import Dispatcher
from expertd.router.layer_batcher import LayerBatcher
from expertd.router.loop import EngineLoop
from expertd.router.sampling.grammars import Grammars
from expertd.router.self_check import load_model
from expertd.router.served import ServedLanguageModel, make_engine
from expertd.router.service import RouterService
from expertd.rpc import wire
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.server import RpcServer
from expertd.runtime.process import DRAIN_SECONDS
from expertd.weights import hub
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertLayer
from expertd.weights.quantized_cache import open_quantized
from expertd_kernels import Kernels
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc

log = logging.getLogger("expertd.router")
_SHUTDOWN_GRACE_SECONDS = 1.0  # for the last outputs to reach the front ends

MakeWorker = Callable[[Checkpoint, Sequence[ExpertLayer], Kernels, WorkerLimits], LocalWorker]


def main(config: RouterConfig, make_local_worker: MakeWorker) -> None:
    device, auth = Device.select(config), ClusterAuth.of(config)
    server = RpcServer(config.listen, "expertd.v1.Router", auth)
    id = f"{time.time_ns() // 10**6:012x}-{secrets.token_hex(2)}"  # an older router's sorts first
    remote_workers = int(device.name == "cpu") if config.workers is None else config.workers
    local_workers = int(has_local_worker(device.name, remote_workers))

    source = open_source(within(config.model_path, config) if config.model_path else locate(config), config)
    routers = HostState.parse(config.host_state).layout.routers if config.host_state else [device.name]
    source, requirements, (budgets, _), mtp_refusal = plan_model(
        source, config, lambda model: _plan_memory(config, model, device.name, remote_workers), routers
    )
    if mtp_refusal:
        log.warning(mtp_refusal)
    checkpoint, layers = source.checkpoint, source.experts()
    own = budgets[config.index]
    kv = kv_budget(requirements, own, config)
    workers = [one for one in budgets[:-1] if not one.role.router]  # the last is the front end

    kernels, location = device.load_kernels(), device.location()
    membership = Membership([layer.shape.experts for layer in layers], remote_workers + local_workers)
    membership.listeners.append(lambda: server.set_serving(not membership.unready_reason()))
    loop = EngineLoop(membership.unready_reason, config.failover_wait)
    membership.listeners.append(loop.wake)  # other workers need other graphs
    dispatcher = Dispatcher(kernels, [layer.shape for layer in layers], membership, source.has_narrow_rows)
    placer = Placer(membership, dispatcher, PlacerConfig(id, requirements.experts.largest, config.replicas))
    batcher = LayerBatcher(dispatcher, loop.wake)

    tokenizer = source.tokenizer_files() if kv else {}
    loaded, language = load_model(source, kernels), None
    if loaded.language and kv:
        graphs, overlap = config.cuda_graphs is AutoChoice.AUTO, config.overlap is AutoChoice.AUTO
        engine = make_engine(
            loaded.language,
            dispatcher,
            kv,
            requirements.max_batch_tokens,
            loop.wake,
            graphs=graphs,
            overlap=overlap,
            speculate=config.speculate is AutoChoice.AUTO,
            mtp=loaded.mtp,
        )
        grammars = Grammars(tokenizer, source.end_tokens)
        language = ServedLanguageModel(
            engine, source.vocab_size, source.end_tokens, kv.max_model_len, tokenizer, grammars
        )
    loop.workloads = [language.engine, batcher] if language else [batcher]
    if local_workers:
        limits = WorkerLimits(own.experts, own.host_memory, config.idle_offload, config.threads)
        worker = make_local_worker(*open_quantized(checkpoint, layers, source.expert_format), kernels, limits)
        member = _local_member(worker, location, config)
        member.store.on_close(lambda: loop.fail(f"the router's own worker failed: {member.store.reason}"))
        membership.add(member)

    model = model_pb2.Model(
        name=config.model,
        revision=hub.revision_of(source.path),
        folder=str(source.path.resolve() if source.path.is_dir() else source.path),
        identity=wire.identity(
            wire.protocol_for(layers), checkpoint, source.settings_digest, source.expert_format
        ),
        vocab_size=source.vocab_size,
        max_model_len=kv.max_model_len if kv else 0,
        layers=map(encode_layer, loaded.layers),
        worker_scratch=requirements.worker_scratch,
        seats=[model_pb2.Seat(expert_memory=one.experts, host_memory=one.host_memory) for one in workers],
        generation_version=1,  # released front ends require it
        stall_timeout=config.stall_timeout,
        precision=source.precision,
    )
    identity = model.identity
    service = RouterService(
        model=model,
        language=language,
        layers={layer.name: layer for layer in loaded.layers},
        experts=router_pb2.ExpertLayers(layers=wire.encode_layers(layers)),
        device=kernels.device,
        loop=loop,
        batcher=batcher,
        membership=membership,
        placer=placer,
        admission=Admission(
            id, membership, dispatcher, checkpoint, identity, location, config.link, auth, lambda: loop.idle
        ),
    )
    if config.rebalance:
        threading.Thread(target=placer.rebalance_forever, args=(config.rebalance,), daemon=True).start()
    stalls = Stalls(membership, config.stall_timeout, on_host=kernels.host_weights)
    stalls.watch_steps(loop.turn)
    stalls.watch_probes()
    if loaded.layers:
        stalls.watch_gate(lambda: batcher.calls if batcher.open and batcher.idle else None)
    _serve(server, service)


def _serve(server: RpcServer, service: RouterService) -> None:
    loop, language = service.loop, service.language
    router_pb2_grpc.add_RouterServicer_to_server(service, server.grpc)
    gc.freeze()  # so that no later collection walks the libraries
    server.grpc.start()
    served = f"a context of {language.max_model_len} tokens" if language else ", ".join(service.layers)
    log.info("listening on %s, with %s", server.address, served)
    signal.signal(signal.SIGTERM, lambda *_: loop.drain(0 if loop.draining else DRAIN_SECONDS))
    try:
        loop.run()
        service.close_streams()
    finally:
        service.membership.close()
        server.stop(_SHUTDOWN_GRACE_SECONDS if loop.draining else None)


def _plan_memory(config: RouterConfig, model: Requirements, device: str, remote_workers: int) -> MemoryPlan:
    if config.host_state:
        host = HostState.parse(config.host_state)
        return plan(model, roles_of(host.layout, model.experts.count, config.link), host.free, config)
    experts = (
        -(-model.experts.count // (remote_workers + 1)) if has_local_worker(device, remote_workers) else 0
    )
    links = remote_workers if uses_nccl(config.link, device) else 0
    role = Role("router", device, True, experts, nccl_links=links)
    return plan(model, [role], free_memory([device]), config)


def _local_member(worker: LocalWorker, location: Location, config: RouterConfig) -> Member:
    host, pid = socket.gethostname(), os.getpid()
    name = worker_name(config.index) if config.host_state else f"{host}-{pid}"
    device, link = worker.executor.kernels.device, LocalLink(worker.executor)
    member = Member(name, pid, host, device, link, worker, RendezvousStore(), location.processor)
    member.refresh()
    return member
