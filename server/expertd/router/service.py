"""The router's gRPC service."""

import concurrent.futures
import contextlib
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import grpc

from expertd.hardware.devices import check_device
from expertd.layers.layer import MoeLayer
from expertd.links.base import LinkError
from expertd.router.cluster.admission import Admission
from expertd.router.cluster.census import census
from expertd.router.cluster.membership import Membership
from expertd.router.cluster.placer import Placer
from expertd.router.codec import decode_generation, decode_inference, encode_member, encode_output
from expertd.router.engine.core import EngineOutput, RequestStream
from expertd.router.engine.sequence import FinishReason
from expertd.router.expert_stream import expert_stream
from expertd.router.layer_batcher import LayerBatcher
from expertd.router.loop import EngineLoop
from expertd.router.served import ServedLanguageModel
from expertd.rpc import tensors
from expertd.runtime.errors import DeviceFailed, ExpertdError, Unavailable
from expertd.runtime.process import announce_answering
from expertd.weights import derived
from expertd_protos import layers_pb2, model_pb2, router_pb2, router_pb2_grpc

# How long `GetCluster` waits for a worker's figures before it gives the last ones.
_REFRESH_SECONDS = 0.5

Context = grpc.ServicerContext


@dataclass
class RouterService(router_pb2_grpc.RouterServicer):
    model: model_pb2.Model
    language: ServedLanguageModel | None
    layers: Mapping[str, MoeLayer]
    experts: router_pb2.ExpertLayers
    device: str
    loop: EngineLoop
    batcher: LayerBatcher
    membership: Membership
    placer: Placer
    admission: Admission
    _clients: set[RequestStream] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.experts.weights_version = self.model.revision or derived.digest(
            self.admission.checkpoint.file_states
        )

    def GetModel(self, request: router_pb2.GetModelRequest, context: Context) -> model_pb2.Model:
        return self.model

    def GetTokenizer(
        self, request: router_pb2.GetTokenizerRequest, context: Context
    ) -> router_pb2.TokenizerFiles:
        return router_pb2.TokenizerFiles(files=self.language.tokenizer if self.language else {})

    def GetExperts(self, request: router_pb2.GetExpertsRequest, context: Context) -> router_pb2.ExpertLayers:
        return self.experts

    def FetchExperts(
        self, request: router_pb2.FetchExpertsRequest, context: Context
    ) -> Iterator[router_pb2.ExpertPiece]:
        return expert_stream(self.admission.checkpoint, self.model.identity, self.experts, request, context)

    def GetCluster(self, request: router_pb2.GetClusterRequest, context: Context) -> router_pb2.Cluster:
        announce_answering()
        unready_reason = self.membership.unready_reason()
        cluster = router_pb2.Cluster(ready=not unready_reason, detail=unready_reason, router=self._state())
        if request.refresh and (members := self.membership.present()):
            threads = concurrent.futures.ThreadPoolExecutor(len(members))
            concurrent.futures.wait(
                [threads.submit(self.membership.refresh, member) for member in members], _REFRESH_SECONDS
            )
            threads.shutdown(wait=False)
        for member in self.membership.present():
            cluster.workers.append(encode_member(member, self.membership.experts_on(member)))
        return cluster

    def GetCensus(self, request: router_pb2.GetCensusRequest, context: Context) -> router_pb2.Census:
        if unready_reason := self.membership.unready_reason():
            context.abort(grpc.StatusCode.UNAVAILABLE, unready_reason)
        try:
            experts = list(census(self.membership.layers, self.membership.table()))
        except Unavailable as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        return router_pb2.Census(experts=experts)

    def Generate(
        self, request_iterator: Iterator[router_pb2.Command], context: Context
    ) -> Iterator[router_pb2.Step]:
        client = RequestStream()
        self._clients.add(client)
        try:
            threading.Thread(
                target=self._apply_commands, args=(client, request_iterator), name="commands", daemon=True
            ).start()
            for outputs in iter(client.outputs.get, None):
                yield router_pb2.Step(outputs=map(encode_output, outputs))
        finally:
            self._clients.discard(client)

    def Infer(self, request: layers_pb2.InferRequest, context: Context) -> layers_pb2.InferReply:
        if not (layer := self.layers.get(request.layer)):
            context.abort(grpc.StatusCode.NOT_FOUND, f"there is no layer {request.layer[:200]!r}")
        try:
            output = self.batcher.infer(layer, decode_inference(request, layer), context.is_active)
            datatype = next(tensor.datatype for tensor in request.inputs if tensor.name == "input")
            return layers_pb2.InferReply(output=tensors.encode("output", output, datatype))
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])
        except Unavailable as error:
            context.abort(grpc.StatusCode.ABORTED, str(error))
        except RuntimeError:  # perhaps in the gate, which does not run in a step
            try:
                check_device(self.admission.endpoint.kernels)
            except DeviceFailed as error:
                self.loop.fail(str(error))
                context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
            raise

    def close_streams(self) -> None:
        """Ends each front end's call in good order."""
        for client in list(self._clients):
            client.outputs.put(None)

    def Join(self, request: router_pb2.JoinRequest, context: Context) -> Iterator[router_pb2.Membership]:
        try:
            with self.admission.admit(request) as member:
                if not context.add_callback(lambda: member.store.close("its connection closed")):
                    return
                yield router_pb2.Membership(id=member.id, link=member.link.kind)
                self.admission.watch(member)
        except (Unavailable, LinkError, OSError) as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"no link to {request.address}: {error}")
        except ExpertdError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        context.abort(grpc.StatusCode.ABORTED, str(member.store.reason))

    def _apply_commands(self, client: RequestStream, commands: Iterator[router_pb2.Command]) -> None:
        language = self.language
        with contextlib.suppress(grpc.RpcError):
            for command in commands:
                try:
                    if not language:
                        raise ValueError("this router serves single layers, and no language model")
                    if command.HasField("cancel"):
                        language.engine.cancel(client, command.id)
                    else:
                        request = client.grouped(
                            decode_generation(command.start, language), command.start.group
                        )
                        language.engine.start(client, command.id, request)
                except ValueError as error:
                    client.outputs.put(
                        [EngineOutput(command.id, finish=FinishReason.INVALID, error=str(error))]
                    )
        if language:
            language.engine.leave(client)
        else:
            client.outputs.put(None)

    def _state(self) -> router_pb2.RouterState:
        state = router_pb2.RouterState(
            pid=os.getpid(),
            host=socket.gethostname(),
            device=self.device,
            running=self.batcher.open,
            id=self.admission.router,
            draining=self.loop.draining,
            worker_failovers=self.membership.failovers,
            placements=self.placer.placements,
            layer_calls=self.batcher.calls,
        )
        if self.language:
            engine, scheduler = self.language.engine, self.language.engine.scheduler
            state.running += len(scheduler.running)
            state.waiting, state.preemptions = len(scheduler.waiting), scheduler.preemptions
            state.kv_blocks, state.kv_blocks_used = scheduler.state.blocks.count, scheduler.state.blocks.used
            state.steps = engine.steps
            state.drafted_tokens, state.accepted_tokens = engine.drafted_tokens, engine.accepted_tokens
        return state
