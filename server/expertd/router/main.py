"""`expertd router`: loads a model's dense weights, and serves it with the workers that join."""

import logging
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from expertd import rpc, wire
from expertd.addresses import Address
from expertd.backends import Backend
from expertd.links.local import LocalLink
from expertd.links.mailbox import Mailbox
from expertd.models import hub
from expertd.models.checkpoint import Checkpoint
from expertd.models.decoder import Decoder
from expertd.models.experts import ExpertLayer
from expertd.models.spec import read_spec
from expertd.models.tensors import find_tensors
from expertd.router.admission import Admission
from expertd.router.blocks import Blocks
from expertd.router.budget import plan_kv
from expertd.router.engine import Engine
from expertd.router.member import LocalWorker, Member
from expertd.router.members import Members
from expertd.router.pool import Pool
from expertd.router.runner import Runner
from expertd.router.scheduler import Scheduler
from expertd.router.service import RouterService
from expertd.router.warmup import warm_up
from expertd.topology import has_local_worker
from expertd_kernels import Kernels
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc

log = logging.getLogger("expertd.router")
_MOST_RUNNING = 256

MakeWorker = Callable[[Checkpoint, Sequence[ExpertLayer], Kernels], LocalWorker]


@dataclass(frozen=True)
class RouterOptions:
    model: str
    model_path: Path | None
    listen: Address
    workers: int
    link: str
    max_model_len: int | None
    kv_memory: int | None
    max_batch_tokens: int
    backend: Backend


def main(options: RouterOptions, make_local_worker: MakeWorker) -> None:
    server = rpc.Server(options.listen, "expertd.v1.Router")
    folder = options.model_path or hub.locate(options.model)
    spec, checkpoint = read_spec(folder), Checkpoint(folder)
    tensors = find_tensors(spec, checkpoint)
    layers = [layer.experts for layer in tensors.layers]
    kernels = options.backend.load()
    decoder = Decoder(spec, tensors, checkpoint, kernels)
    local = has_local_worker(kernels.device, options.workers)
    required, free = options.workers + local, options.backend.free_memory()
    if kernels.device != "cpu":
        free = max(free - sum(e.nbytes for layer in layers for e in layer.experts) // required, 0)
    kv = plan_kv(decoder.block_bytes(), spec.context, free, options.kv_memory, options.max_model_len)
    warm_up(decoder, kv.max_model_len)

    members = Members([layer.shape.experts for layer in layers], required, server.set_serving)
    pool = Pool(kernels, [layer.shape for layer in layers], members)
    scheduler = Scheduler(Blocks(kv.blocks, kv.idle_limit), options.max_batch_tokens, _MOST_RUNNING)
    engine = Engine(scheduler, Runner(decoder, pool, kv.blocks))
    if local:
        members.add(_local_member(members.new_id(), make_local_worker(checkpoint, layers, kernels)))

    model = model_pb2.Model(
        name=options.model,
        revision=hub.revision_of(folder),
        folder=str(folder.resolve()),
        identity=wire.identity(checkpoint),
        vocab_size=spec.vocab_size,
        max_model_len=kv.max_model_len,
    )
    service = RouterService(
        spec=spec,
        model=model,
        tokenizer=router_pb2.TokenizerFiles(files=hub.read_tokenizer_files(folder)),
        experts=router_pb2.ExpertLayers(layers=wire.encode_layers(layers)),
        device=kernels.device,
        engine=engine,
        members=members,
        admission=Admission(members, pool, model.identity, options.backend.site(), options.link),
    )
    router_pb2_grpc.add_RouterServicer_to_server(service, server.grpc)
    server.grpc.start()
    log.info("listening on %s, with a context of %d tokens", server.address, kv.max_model_len)
    try:
        engine.run()
    finally:
        members.close()
        server.stop()


def _local_member(id: str, worker: LocalWorker) -> Member:
    return Member(
        id, os.getpid(), socket.gethostname(), worker.kernels.device, LocalLink(worker), worker, Mailbox()
    )
