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

from expertd import memory, rpc, sources, wire
from expertd.addresses import Address
from expertd.backends import Backend, free_memory
from expertd.layers.settings import Given
from expertd.links.local import LocalLink
from expertd.links.mailbox import Mailbox
from expertd.memory import Limits, Role, Wishes
from expertd.models import hub
from expertd.models.checkpoint import Checkpoint
from expertd.models.experts import ExpertLayer
from expertd.models.needs import Needs
from expertd.models.requantised import requantised
from expertd.process import DRAIN_SECONDS
from expertd.router.admission import Admission
from expertd.router.batcher import Batcher
from expertd.router.loop import Loop
from expertd.router.member import LocalWorker, Member
from expertd.router.members import Members
from expertd.router.messages import GENERATION_VERSION, encode_layer
from expertd.router.placer import Placer, PlacerSettings
from expertd.router.pool import Pool
from expertd.router.served import open_source
from expertd.router.service import RouterService
from expertd.topology import HostState, Site, has_local_worker, seat_name
from expertd.trust import Trust
from expertd_kernels import Format, Kernels
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc

log = logging.getLogger("expertd.router")
_GOODBYE_SECONDS = 1.0  # for the last outputs to reach the front ends

MakeWorker = Callable[[Checkpoint, Sequence[ExpertLayer], Kernels, Limits], LocalWorker]


@dataclass(frozen=True)
class RouterOptions:
    model: str
    revision: str | None
    model_backend: str  # auto, native or transformers
    quantize: Format | None
    model_path: Path | None
    given: Given
    listen: Address
    workers: int
    link: str
    wishes: Wishes
    idle_offload: float
    failover_wait: float
    host: HostState | None  # from a supervisor, whose whole server this router plans for
    max_batch_tokens: int
    backend: Backend
    replicas: float | None
    rebalance: float
    trust: Trust


def main(options: RouterOptions, make_local_worker: MakeWorker) -> None:
    server = rpc.Server(options.listen, "expertd.v1.Router", options.trust)
    id, site = f"{time.time_ns() // 10**6:012x}-{secrets.token_hex(2)}", options.backend.site()
    folder = options.model_path or sources.locate(
        options.model, options.revision, options.model_backend, options.quantize
    )
    source = open_source(
        folder, options.given, options.max_batch_tokens, options.model_backend, options.quantize
    )
    checkpoint, layers, needs = source.checkpoint, source.experts, source.needs
    local = has_local_worker(options.backend.device, options.workers)
    (own, *others), kv = _plan_memory(options, needs, local)

    kernels = options.backend.load()
    members = Members([layer.shape.experts for layer in layers], options.workers + local)
    members.listeners.append(lambda: server.set_serving(not members.trouble()))
    loop = Loop(members.trouble, options.failover_wait)
    pool = Pool(kernels, [layer.shape for layer in layers], members)
    placer = Placer(members, pool, PlacerSettings(id, needs.expert, options.replicas))
    loaded, batcher = source.load(pool, kv, loop.wake), Batcher(kernels, pool, loop.wake)
    language = loaded.language
    loop.lanes = [language.engine, batcher] if language else [batcher]
    if local:
        limits = Limits(own.experts, own.pinned, options.idle_offload)
        member = _local_member(
            make_local_worker(*requantised(checkpoint, layers, options.quantize), kernels, limits),
            site,
            options,
        )
        member.mailbox.on_close(lambda: loop.fail(f"the router's own worker failed: {member.mailbox.reason}"))
        members.add(member)

    model = model_pb2.Model(
        name=options.model,
        revision=hub.revision_of(folder),
        folder=str(folder.resolve()),
        identity=wire.identity(checkpoint, source.settings, options.quantize),
        vocab_size=language.spec.vocab_size if language else 0,
        max_model_len=language.max_model_len if language else 0,
        layers=map(encode_layer, loaded.layers),
        worker_scratch=needs.worker_scratch,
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
            pool,
            checkpoint,
            model.identity,
            site,
            options.link,
            options.trust,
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
        threading.Thread(target=placer.rebalance_for_ever, args=(options.rebalance,), daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: loop.drain(0 if loop.draining else DRAIN_SECONDS))
    try:
        loop.run()
        service.say_goodbye()
    finally:
        members.close()
        server.stop(_GOODBYE_SECONDS if loop.draining else None)


def _plan_memory(options: RouterOptions, needs: Needs, local: bool) -> memory.Plan:
    if options.host:
        roles = memory.roles_of(options.host.layout, needs.experts, options.link)
        return memory.plan(needs, roles, options.host.free, options.wishes)
    device, share = options.backend.device, -(-needs.experts // (options.workers + 1)) * local
    return memory.plan(needs, [Role("router", device, True, share)], free_memory([device]), options.wishes)


def _local_member(worker: LocalWorker, site: Site, options: RouterOptions) -> Member:
    host, pid = socket.gethostname(), os.getpid()
    name = seat_name(0) if options.host else f"{host}-{pid}"
    member = Member(
        name, pid, host, worker.kernels.device, LocalLink(worker), worker, Mailbox(), site.processor
    )
    member.refresh()
    return member
