"""The router's gRPC service."""

import concurrent.futures
import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import grpc

from expertd.errors import ExpertdError, Unavailable
from expertd.links.base import LinkError
from expertd.models.spec import ModelSpec
from expertd.router.admission import Admission
from expertd.router.census import census
from expertd.router.engine import Client, Engine, Output
from expertd.router.loop import Loop
from expertd.router.members import Members
from expertd.router.messages import decode_generation, encode_member, encode_output
from expertd.router.placer import Placer
from expertd.router.sequence import Finish
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc

# How long `GetCluster` waits for a worker's figures before it gives the last ones.
_REFRESH_SECONDS = 0.5

Context = grpc.ServicerContext


@dataclass
class RouterService(router_pb2_grpc.RouterServicer):
    spec: ModelSpec
    model: model_pb2.Model
    tokenizer: router_pb2.TokenizerFiles
    experts: router_pb2.ExpertLayers
    device: str
    loop: Loop
    engine: Engine
    members: Members
    placer: Placer
    admission: Admission

    def GetModel(self, request: router_pb2.GetModelRequest, context: Context) -> model_pb2.Model:
        return self.model

    def GetTokenizer(
        self, request: router_pb2.GetTokenizerRequest, context: Context
    ) -> router_pb2.TokenizerFiles:
        return self.tokenizer

    def GetExperts(self, request: router_pb2.GetExpertsRequest, context: Context) -> router_pb2.ExpertLayers:
        return self.experts

    def GetCluster(self, request: router_pb2.GetClusterRequest, context: Context) -> router_pb2.Cluster:
        trouble = self.members.trouble()
        cluster = router_pb2.Cluster(ready=not trouble, detail=trouble, router=self._state())
        if request.refresh and (members := self.members.present()):
            threads = concurrent.futures.ThreadPoolExecutor(len(members))
            concurrent.futures.wait(
                [threads.submit(self.members.refresh, member) for member in members], _REFRESH_SECONDS
            )
            threads.shutdown(wait=False)
        cluster.workers.extend(map(encode_member, self.members.present()))
        return cluster

    def GetCensus(self, request: router_pb2.GetCensusRequest, context: Context) -> router_pb2.Census:
        if trouble := self.members.trouble():
            context.abort(grpc.StatusCode.UNAVAILABLE, trouble)
        try:
            experts = list(census(self.members.layers, self.members.plan()))
        except Unavailable as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        return router_pb2.Census(experts=experts)

    def Generate(
        self, request_iterator: Iterator[router_pb2.Command], context: Context
    ) -> Iterator[router_pb2.Step]:
        client = self.engine.connect()
        threading.Thread(
            target=self._obey, args=(client, request_iterator), name="commands", daemon=True
        ).start()
        for outputs in iter(client.outputs.get, None):
            yield router_pb2.Step(outputs=map(encode_output, outputs))

    def Join(self, request: router_pb2.JoinRequest, context: Context) -> Iterator[router_pb2.Membership]:
        try:
            with self.admission.admit(request) as member:
                if not context.add_callback(lambda: member.mailbox.close("its connection closed")):
                    return
                yield router_pb2.Membership(id=member.id, link=member.link.kind)
                self.admission.watch(member)
        except (Unavailable, LinkError, OSError) as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"no link to {request.address}: {error}")
        except ExpertdError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        context.abort(grpc.StatusCode.ABORTED, str(member.mailbox.reason))

    def _obey(self, client: Client, commands: Iterator[router_pb2.Command]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for command in commands:
                if command.HasField("cancel"):
                    self.engine.cancel(client, command.id)
                    continue
                try:
                    request = decode_generation(command.start, self.spec, self.model.max_model_len)
                except ValueError as error:
                    client.outputs.put([Output(command.id, finish=Finish.INVALID, error=str(error))])
                else:
                    self.engine.start(client, command.id, request)
        self.engine.leave(client)

    def _state(self) -> router_pb2.RouterState:
        scheduler = self.engine.scheduler
        return router_pb2.RouterState(
            pid=os.getpid(),
            host=socket.gethostname(),
            device=self.device,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_blocks=scheduler.blocks.count,
            kv_blocks_used=scheduler.blocks.used,
            steps=self.engine.steps,
            preemptions=scheduler.preemptions,
            id=self.admission.router,
            draining=self.loop.draining,
            worker_failovers=self.members.failovers,
            placements=self.placer.placements,
        )
