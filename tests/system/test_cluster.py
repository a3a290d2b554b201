"""Two routers and a front end on one pool, over TLS and with a token. The tests run in order."""

import contextlib
import json
import signal
import subprocess

import grpc
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import check_health, open_channel
from expertd.rpc.server import LIVE
from expertd.runtime.addresses import Address
from expertd_client import Client
from expertd_protos import router_pb2, router_pb2_grpc, worker_pb2, worker_pb2_grpc
from tests.support import models
from tests.support.chaos import answer, traffic
from tests.support.deploy import metrics_in_deploy
from tests.support.servers import Command, free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def certify(folder):
    """As the manual has it."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=expertd"
    )
    files = "-addext subjectAltName=DNS:expertd -keyout key.pem -out cert.pem"
    subprocess.run(f"{command} {files}".split(), cwd=folder, check=True, capture_output=True)
    return ClusterAuth("sesame", folder / "cert.pem", folder / "key.pem")


class Cluster:
    def __init__(self, stack, model, auth):
        self._stack, self._model, self.auth = stack, model, auth
        self.addresses, self.port = [Address("127.0.0.1", free_port()) for _ in range(2)], free_port()
        self.env = {
            "EXPERTD_CLUSTER_TOKEN": auth.token,
            "EXPERTD_CLUSTER_CERT": str(auth.cert),
            "EXPERTD_CLUSTER_KEY": str(auth.key),
            "EXPERTD_JOIN": ",".join(map(str, self.addresses)),
            "EXPERTD_LOG_FORMAT": "json",
            "EXPERTD_THREADS": "1",
        }
        self.bound = Address("127.0.0.2", free_port())
        self.workers = [
            self.start("worker", "--name=a", f"--advertise={self.bound}"),
            self.start("worker", "--name=b"),
        ]
        routers = [f"--router={address}" for address in self.addresses]
        self.front = self.start("api", *routers, f"--port={self.port}", "--expert-metrics")
        self.routers = [self.start_router(address) for address in self.addresses]
        self.http = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False)
        )
        self.sdk = stack.enter_context(Client(str(self.http.base_url), retries=0))
        wait_for(lambda: self.ready_routers() == 2)
        wait_for(lambda: [w.experts for w in self.sdk.cluster().workers] == [8, 8])

    def start(self, *arguments, **env):
        return self._stack.enter_context(Command(*arguments, env=self.env | env))

    def start_router(self, address):
        return self.start("router", self._model, f"--listen={address}", "--replicas=0.25", "--rebalance=1")

    def ready_routers(self):
        with contextlib.suppress(httpx.TransportError):
            return sum(router["ready"] for router in self.http.get("/v1/cluster").json().get("routers", []))

    def placement_at(self, address):
        with open_channel(address, self.auth) as channel:
            census = self.auth.sign(router_pb2_grpc.RouterStub(channel)).GetCensus(
                router_pb2.GetCensusRequest()
            )
        return [list(expert.workers) for expert in census.experts]

    def metrics(self):
        totals = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tiny, certify(tmp_path_factory.mktemp("tls")))


def logged(command):
    return [json.loads(line) for line in command.output.splitlines()]


def test_a_request_is_counted_and_logged_without_its_text(cluster):
    before, body = cluster.metrics(), {"prompt": "my secret " * 9, "max_tokens": 5, "ignore_eos": True}
    replies = [
        cluster.http.post("/v1/completions", json=body, headers=h) for h in ({"X-Request-Id": "r-1"}, {})
    ]
    cluster.http.post("/v1/completions", json={"prompt": [], "user": "my secret"})
    after, usages = cluster.metrics(), [reply.json()["usage"] for reply in replies]
    prompt, cached = usages[0]["prompt_tokens"], usages[1]["prompt_tokens_details"]["cached_tokens"]
    expected = {
        "requests_total": 3,
        "queue_seconds_count": 2,
        "first_token_seconds_count": 2,
        "inter_token_seconds_count": 8,
        "generated_tokens_total": 10,
        "prompt_tokens_total": 2 * prompt,
        "prefix_hit_tokens_total": cached,
        "worker_rows_total": (2 * prompt - cached + 8) * 2 * 3,
        "expert_rows_total": (2 * prompt - cached + 8) * 2 * 3,
    }
    gained = {name.removeprefix("expertd_"): after[name] - before.get(name, 0) for name in after}
    assert cached and {name: gained[name] for name in expected} == expected
    assert 20 <= gained["worker_round_trips_total"] <= 40
    assert 0 < gained["queue_seconds_sum"] < gained["first_token_seconds_sum"]
    assert metrics_in_deploy() <= after.keys()

    ended = [line for line in logged(cluster.front) if "status" in line]
    assert [line["request_id"] for line in ended[:2]] == ["r-1", replies[1].headers["x-request-id"]]
    assert [(line["status"], line.get("completion_tokens")) for line in ended] == [
        (200, 5),
        (200, 5),
        (400, None),
    ]
    for command in [cluster.front, *cluster.routers, *cluster.workers]:
        assert logged(command) and "secret" not in command.output and "sesame" not in command.output


def test_nothing_but_health_is_open_without_the_token_or_without_tls(cluster, tmp_path):
    def router_call(channel, auth):
        return auth.sign(router_pb2_grpc.RouterStub(channel)).GetModel(router_pb2.GetModelRequest())

    def worker_call(channel, auth):
        return next(auth.sign(worker_pb2_grpc.WorkerStub(channel)).OpenLink(iter([worker_pb2.Letter()])))

    cert = cluster.auth.cert
    for address, call in [(cluster.addresses[0], router_call), (cluster.bound, worker_call)]:
        wait_for(lambda: check_health(address, ClusterAuth(ca=cert), LIVE) is None)  # noqa: B023
        for auth, code in [
            (ClusterAuth(ca=cert), "UNAUTHENTICATED"),
            (ClusterAuth("sesam", ca=cert), "UNAUTHENTICATED"),
            (ClusterAuth("sesame"), "UNAVAILABLE"),
            (certify(tmp_path), "UNAVAILABLE"),
        ]:
            with open_channel(address, auth) as channel, pytest.raises(grpc.RpcError) as refusal:
                call(channel, auth)
            assert refusal.value.code().name == code
    assert "the cluster token is wrong" in cluster.start("worker", EXPERTD_CLUSTER_TOKEN="guess").failure()
    assert cluster.start("probe", cluster.bound).process.wait(30) == 0


def test_both_routers_serve_and_the_older_alone_places_replicas(cluster):
    def agreed():
        first, second = map(cluster.placement_at, cluster.addresses)
        return first == second and sum(map(len, first)) == 20

    before = cluster.sdk.cluster().routers[1].placements  # it may have been the first to start
    with traffic(cluster.sdk):
        wait_for(agreed)
        wait_for(lambda: all(router.steps > 100 for router in cluster.sdk.cluster().routers))
    state = cluster.sdk.cluster()
    assert [worker.rebalancer for worker in state.workers] == [state.routers[0].id] * 2
    assert state.routers[1].placements == before


def test_streams_go_on_when_a_router_freezes_is_replaced_or_drains(cluster):
    older, younger = cluster.sdk.cluster().routers
    with traffic(cluster.sdk) as answered:
        wait_for(lambda: cluster.sdk.cluster().routers[0].running)
        psutil.Process(older.pid).send_signal(signal.SIGSTOP)
        wait_for(lambda: cluster.metrics()["expertd_router_failovers_total"] == 1)
        psutil.Process(older.pid).kill()
        wait_for(lambda: [worker.rebalancer for worker in cluster.sdk.cluster().workers] == [younger.id] * 2)
        cluster.start_router(Address.parse(older.address))
        wait_for(lambda: cluster.ready_routers() == 2)
        assert cluster.sdk.cluster().routers[1].placements == 0

        wait_for(lambda: cluster.sdk.cluster().routers[0].running)
        resumed = cluster.metrics()["expertd_resumed_generations_total"]
        leaving = next(router.process for router in cluster.routers if router.process.pid == younger.pid)
        leaving.terminate()
        assert leaving.wait(20) == 0
        count = len(answered)
        wait_for(lambda: len(answered) > count + 3)
    assert resumed > 0 and cluster.metrics()["expertd_router_failovers_total"] == 1


def test_a_router_with_another_checkpoint_is_left_out_and_stops_nothing(cluster, tmp_path):
    (used,) = cluster.sdk.cluster().routers
    (free,) = set(cluster.addresses) - {Address.parse(used.address)}
    other = models.save(models.build("granitemoe", seed=1), tmp_path)
    with Command("router", other, f"--listen={free}", env=cluster.env):
        wait_for(lambda: all("the router's checkpoint is" in worker.output for worker in cluster.workers))
        wait_for(lambda: cluster.sdk.complete("a", max_tokens=1))
        assert [router.id for router in cluster.sdk.cluster().routers] == [used.id]


def test_the_last_worker_finishes_the_open_requests_before_it_leaves(cluster):
    expected = answer(cluster.sdk, 0, tokens=300)
    with contextlib.closing(cluster.sdk.complete_stream("a", ignore_eos=True, max_tokens=1500)) as stream:
        cluster.workers[0].process.terminate()
        assert answer(cluster.sdk, 0, tokens=300) == expected
        assert cluster.workers[0].process.wait(20) == 0
    stream = cluster.sdk.complete_stream("a", ignore_eos=True, max_tokens=1500)
    cluster.workers[1].process.terminate()
    assert list(stream)[-1].usage.completion_tokens == 1500
    assert cluster.workers[1].process.wait(20) == 0
    assert cluster.metrics()["expertd_router_worker_failovers_total"] == 0
    assert [cluster.http.get(path).status_code for path in ("/health", "/health/live")] == [503, 200]
