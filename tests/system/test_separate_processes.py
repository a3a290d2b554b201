"""`expertd api`, `router` and `worker` started one by one, and their gRPC services."""

import contextlib
import re
import threading

import grpc
import httpx
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import open_channel
from expertd.runtime.addresses import Address
from expertd_client import Client
from expertd_protos import router_pb2, router_pb2_grpc
from tests.support import models
from tests.support.servers import Command, free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


class Cluster:
    def __init__(self, stack, model):
        self.address, port = Address("127.0.0.1", free_port()), free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.worker = stack.enter_context(Command("worker", f"--join=localhost:{self.address.port}"))
        stack.enter_context(Command("api", f"--router={self.address}", f"--port={port}"))
        assert wait_for(self.health) == 503
        stack.enter_context(Command("router", model, f"--listen={self.address}"))
        wait_for(lambda: self.health() == 200)
        self.sdk = stack.enter_context(Client(self.url, retries=0))
        self.stub = router_pb2_grpc.RouterStub(stack.enter_context(open_channel(self.address, ClusterAuth())))

    def health(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health").status_code

    def generate(self, **generation):
        def commands():
            yield router_pb2.Command(id=7, start=router_pb2.Generation(**generation))
            done.wait()

        done, outputs = threading.Event(), []
        for step in self.stub.Generate(commands(), timeout=60):
            outputs += step.outputs
            if outputs[-1].finish:
                done.set()
        return outputs


@pytest.fixture(scope="module")
def cluster(tiny):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tiny)


def test_health_and_reflection_are_on(cluster):
    worker = Address.parse(re.search(r"listening on (\S+)", cluster.worker.output)[1])
    for address, service in [(cluster.address, "expertd.v1.Router"), (worker, "expertd.v1.Worker")]:
        with open_channel(address, ClusterAuth()) as channel:
            changes = health_pb2_grpc.HealthStub(channel).Watch(
                health_pb2.HealthCheckRequest(service=service), timeout=30
            )
            assert any(reply.status == reply.SERVING for reply in changes)
            assert service in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_worker_may_come_and_go(cluster):
    def shares():
        state = cluster.sdk.cluster()
        return state.ready and [w.resident_experts for w in state.workers if w.state == "ready"]

    expected = cluster.sdk.chat("hello", seed=1, max_tokens=9, logprobs=0).choices
    with Command("worker", f"--join={cluster.address}"):
        wait_for(lambda: shares() == [8, 8])
        assert cluster.sdk.chat("hello", seed=1, max_tokens=9, logprobs=0).choices == expected
    wait_for(lambda: shares() == [16])
    assert cluster.sdk.chat("hello", seed=1, max_tokens=9, logprobs=0).choices == expected


def test_a_generation_can_be_resumed_over_grpc(cluster):
    request = {"prompt": [5, 6], "max_tokens": 10, "temperature": 1.0, "seed": 3, "ignore_eos": True}
    tokens = [output.token for output in cluster.generate(**request)]
    assert len(tokens) == 10
    assert [output.token for output in cluster.generate(generated=tokens[:4], **request)] == tokens[4:]


def test_messages_may_exceed_4_mib_both_ways(cluster):
    (output,) = cluster.generate(prompt=[5] * 4000, max_tokens=0, logprobs=256, score_prompt=True)
    assert output.ByteSize() > 4 << 20 and len(output.prompt_scores) == 3999
    (output,) = cluster.generate(prompt=[5] * (5 << 20))
    assert "exceed the context" in output.error


@pytest.mark.parametrize("generation", [{}, {"prompt": [301]}, {"prompt": [5], "temperature": float("nan")}])
def test_a_bad_generation_is_refused(cluster, generation):
    assert [output.finish for output in cluster.generate(**generation)] == [router_pb2.FINISH_INVALID]


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("protocol", 999, "protocol version"),
        ("precision", "float16", "precision"),
        ("fingerprint", "0", "checkpoint"),
    ],
)
def test_the_router_refuses_a_worker_that_differs(cluster, field, value, named):
    identity = cluster.stub.GetModel(router_pb2.GetModelRequest()).identity
    setattr(identity, field, value)
    with pytest.raises(grpc.RpcError, match=f"the router's {named} is .*, but the worker's is {value}"):
        next(cluster.stub.Join(router_pb2.JoinRequest(identity=identity)))


def test_a_worker_with_other_weights_says_so(cluster, tmp_path):
    other = models.save(models.build("granitemoe", seed=1), tmp_path)
    with Command("worker", f"--join={cluster.address}", f"--model-path={other}") as worker:
        assert "the router's checkpoint is" in worker.failure()


def test_a_language_models_blocks_are_served_as_layers(cluster):
    model, tokens = models.build("granitemoe"), torch.tensor([models.random_tokens(0, 20)])
    with torch.no_grad():
        expected = model(tokens).logits
        assert not any("expert" in name for name, _ in cluster.sdk.attach(model).named_parameters())
        assert (model(tokens).logits - expected).abs().max() <= 1e-4
