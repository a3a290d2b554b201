"""A worker without the checkpoint, and the router's expert stream over real gRPC."""

import contextlib
import itertools
import logging
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from expertd.config.commands import WorkerConfig
from expertd.layers import conversion
from expertd.layers.reading.ranks import Files
from expertd.layers.settings import SettingOverrides
from expertd.models.gguf.source import GgufSource
from expertd.models.native import NativeSource
from expertd.models.single_layers import LayersSource
from expertd.planner.plan import WorkerLimits
from expertd.router.expert_stream import expert_stream
from expertd.rpc import wire
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import open_channel
from expertd.rpc.server import RpcServer
from expertd.runtime.addresses import Address
from expertd.runtime.errors import ExpertdError
from expertd.weights import expert_pieces, inventory
from expertd.weights.experts import expert_ids, slot_bytes
from expertd.weights.quantized_cache import open_quantized
from expertd.worker.expert_source import open_experts
from expertd.worker.fetching import fetch_cache, fetch_log, fetcher
from expertd.worker.worker import Worker
from expertd_kernels import Format, Share
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc, worker_pb2
from tests.support import ggufs, models, quantised
from tests.support.kernels import cpu_kernels, floats, triton_kernels
from tests.support.layers import CASES
from tests.support.waiting import wait_for

AUTH = ClusterAuth("secret")
EVERY = expert_ids([8, 8])
EVEN, ODD = EVERY[::2], EVERY[1::2]
SIZE, ROOM = 26_688, 28_672  # of an expert of `tiny`: as sent, and on disk


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(expert_pieces, "PIECE_BYTES", 4000)  # so that a matrix takes several
    monkeypatch.setattr(fetcher, "_RETRY_SECONDS", 0.01)


class Sender(router_pb2_grpc.RouterServicer):
    """The part of a router that sends experts. `network` stands between it and the worker."""

    def __init__(self, source):
        self.source, self.layers, self.network = source, source.experts(), lambda pieces, context: pieces
        protocol = wire.protocol_for(self.layers)
        identity = wire.identity(protocol, source.checkpoint, source.settings_digest, source.expert_format)
        self.model = model_pb2.Model(name="some/model", folder="/another/host", identity=identity)
        self.experts = router_pb2.ExpertLayers(layers=wire.encode_layers(self.layers), weights_version="1")
        self.address = Address("127.0.0.1", 0)
        self.start()

    def start(self):
        self.server = RpcServer(self.address, "expertd.v1.Router", AUTH)
        router_pb2_grpc.add_RouterServicer_to_server(self, self.server.grpc)
        self.server.grpc.start()
        self.address = self.server.address

    def FetchExperts(self, request, context):
        pieces = expert_stream(self.source.checkpoint, self.model.identity, self.experts, request, context)
        return self.network(pieces, context)

    def reading_worker(self, kernels=None):
        opened = open_quantized(self.source.checkpoint, self.layers, self.source.expert_format)
        return Worker(*opened, kernels or cpu_kernels())

    def fetching_worker(self, *others, slots=None, fetch_cache=None, kernels=None):
        config = WorkerConfig(join=[one.address for one in (self, *others)], fetch_cache=fetch_cache)
        checkpoint, layers, _, supply = open_experts(config, AUTH, self.address, self.model, self.experts)
        limits = WorkerLimits(slots and slots * slot_bytes(layers), idle_offload=0)
        return Worker(checkpoint, layers, kernels or cpu_kernels(), limits, supply)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(source):
            sender = Sender(source)
            stack.callback(lambda: sender.server.stop())
            return sender

        yield start


@pytest.fixture
def router(serve, tiny):
    return serve(NativeSource(tiny, None))


def outputs(worker, keys):
    """The bytes of one call to each layer, on those experts."""
    result, kernels = [], worker.executor.kernels
    for layer, group in itertools.groupby(keys, lambda key: key[0]):
        ids = [expert for _, expert in group]
        x = floats(np.random.default_rng(0), len(ids), worker.executor.shapes[layer].hidden_size)
        share = Share(kernels.upload(x), np.int32([range(len(ids)), ids]))
        result.append(kernels.download(worker.executor.compute(layer, share)).tobytes())
    return result


def file_of(worker):
    return worker._supply.checkpoint.shards[0]


def experts_on_disk(worker):
    """By the file system's account."""
    return file_of(worker).path.stat().st_blocks * 512 // ROOM


def fetched(worker):
    return worker.stats().fetched_bytes / SIZE


def end(worker):
    """Gives up its file, as the end of its process would."""
    file = file_of(worker)
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), file.fd)
    del file._lease


def overwrite(worker, key):
    path = file_of(worker).path
    with path.open("r+b") as file:
        file.seek(worker._supply.layers[key[0]].experts[key[1]].down.values.offset + 100)
        file.write(b"damage")
    os.utime(path, (0, 0))  # The clock of a file system may not have moved since the last write.


def saved(family, folder):
    return models.save(models.build(family), folder)


def single_layer(name):
    case = CASES[name]
    return LayersSource(conversion.cached(Files.of(case.files)), SettingOverrides.parse(case.settings, None))


SOURCES = {
    "plain": lambda folder: NativeSource(saved("granitemoe", folder), None),
    "int8": lambda folder: NativeSource(saved("granitemoe", folder), Format.INT8),
    "strides and biases": lambda folder: NativeSource(saved("gpt_oss", folder), None),
    "int4 of strides and biases": lambda folder: NativeSource(saved("gpt_oss", folder), Format.INT4),
    "mxfp4": lambda folder: NativeSource(quantised.save("gpt_oss", folder)[0], None),
    "gguf": lambda folder: GgufSource(ggufs.write(folder / "m.gguf", *ggufs.granite(ggufs.K_MIX)), None),
    "single layer": lambda folder: single_layer("tutel-2rank"),
} | {
    layout: lambda folder, layout=layout: NativeSource(quantised.save_layout(layout, folder)[0], None)
    for layout in ("awq", "gptq", "compressed-nvfp4", "compressed-fp8-stacked")
}


@pytest.mark.parametrize("name", SOURCES)
def test_fetched_experts_give_the_same_bits_resident_or_cold(serve, tmp_path, name):
    router = serve(SOURCES[name](tmp_path))
    keys = expert_ids([len(layer.experts) for layer in router.layers])
    resident, cold = router.fetching_worker(), router.fetching_worker(slots=1)
    resident.load(keys)
    answers = outputs(resident, keys), outputs(cold, keys)
    assert not (tmp_path / "cache/expertd/experts").exists()  # nobody has written a quantised copy
    assert answers == (outputs(router.reading_worker(), keys),) * 2
    has_zeros = any(encoding.zeros for encoding in router.layers[0].encodings)  # Those are always loaded.
    assert bool(cold.stats().cold_bytes) != has_zeros and not resident.stats().misses


def test_the_disk_follows_the_share(router):
    worker, expected = router.fetching_worker(slots=3), outputs(router.reading_worker(), EVERY)
    for _ in range(2):
        worker.measure()
        assert fetched(worker) == 3 and experts_on_disk(worker) == 3
    worker.load(EVEN)
    assert fetched(worker) == 9 and experts_on_disk(worker) == 9  # Two of those three are in its share.

    for _ in range(2):  # It inherits the others, and fetches each once.
        assert outputs(worker, EVERY) == expected
        assert fetched(worker) == 16 and experts_on_disk(worker) == 16
    worker.housekeeping(time.monotonic() + 10)
    assert experts_on_disk(worker) == 9
    worker.load(ODD[:4])
    assert experts_on_disk(worker) == 4 and worker.stats().fetch_cache_bytes == 4 * ROOM
    worker.load([])  # as when it drains
    worker.measure()
    assert experts_on_disk(worker) == 4 and fetched(worker) <= 16 + 4
    assert outputs(worker, EVERY) == expected  # Some were last computed cold, from where holes are now.


def test_a_small_cache_keeps_the_experts_that_are_not_resident(router):
    worker = router.fetching_worker(slots=13, fetch_cache=3 * ROOM)
    worker.load(EVERY)
    before = fetched(worker)
    with worker._supply.holding(set(EVERY) - set(worker._cache)):
        assert experts_on_disk(worker) == 3 and fetched(worker) == before
    assert outputs(worker, EVERY) == outputs(router.reading_worker(), EVERY)
    with pytest.raises(ExpertdError, match=r"--fetch-cache is 1\.0 KiB, but one expert takes 28\.0 KiB"):
        router.fetching_worker(fetch_cache=1024)


def test_inheriting_more_than_its_disk_has_room_for_fills_no_disk(router, monkeypatch):
    worker = router.fetching_worker(slots=1)
    monkeypatch.setattr(fetch_cache, "_SPARE_DISK", 0)
    monkeypatch.setattr(file_of(worker), "free_bytes", lambda: (10 - experts_on_disk(worker)) * ROOM)
    worker.load(EVEN)
    assert outputs(worker, EVERY) == outputs(router.reading_worker(), EVERY)
    assert experts_on_disk(worker) == 10


def test_placements_evict_nothing_that_a_call_is_reading(router):
    worker = router.fetching_worker(slots=1, fetch_cache=2 * ROOM)
    expected = outputs(router.reading_worker(), EVERY)
    with ThreadPoolExecutor(1) as thread:
        placing = thread.submit(lambda: [worker.load(keys) for keys in [EVEN, ODD] * 4])
        while not placing.done():
            assert outputs(worker, EVERY) == expected
    assert placing.result() and experts_on_disk(worker) == 2


def test_a_device_worker_fetches_for_its_pinned_memory_too(router):
    config = WorkerConfig(join=[router.address], fetch_cache=ROOM)
    checkpoint, layers, _, supply = open_experts(config, AUTH, router.address, router.model, router.experts)
    worker = Worker(checkpoint, layers, triton_kernels(), WorkerLimits(SIZE, 4 * SIZE), supply)
    assert experts_on_disk(worker) == 1  # It has timed one.
    worker.load(EVERY[:4])
    assert len(worker.mover.pinned) == 2
    actual, expected = (
        np.frombuffer(outputs(one, EVERY[:4])[0], np.float32) for one in (worker, router.reading_worker())
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_a_restart_fetches_only_what_is_damaged_or_unfinished(router):
    first = router.fetching_worker()
    first.load(EVEN)
    file_of(first).write(ODD[0], 0, b"x" * SIZE)  # as if it were killed before the checksum
    overwrite(first, EVEN[2])
    end(first)
    second = router.fetching_worker(slots=1)
    second.load(EVEN)
    assert fetched(second) == 1 and experts_on_disk(second) == 8
    assert outputs(second, EVERY) == outputs(router.reading_worker(), EVERY)


@pytest.mark.parametrize(
    ("damage", "again"),
    [
        (lambda worker: overwrite(worker, EVERY[5]), 1),
        (lambda worker: os.truncate(file_of(worker).path, 0), 15),
    ],
)
def test_damage_under_a_running_worker_is_repaired(router, damage, again):
    worker = router.fetching_worker(slots=1)
    worker.load(EVERY)
    damage(worker)
    assert outputs(worker, EVERY) == outputs(router.reading_worker(), EVERY)
    assert fetched(worker) == 16 + again


def flipped(piece, context):
    yield router_pb2.ExpertPiece(data=bytes([piece.data[0] ^ 1]) + piece.data[1:], checksum=piece.checksum)


def broken_off(piece, context):
    context.abort(grpc.StatusCode.UNAVAILABLE, "the connection was reset")


def with_fault(fault, positions):
    """A network in which `fault` replaces a piece of each stream, while there are `positions`."""

    def network(pieces, context):
        position = next(positions, None)
        for number, piece in enumerate(pieces):
            yield from fault(piece, context) if number == position else [piece]

    return network


@pytest.mark.parametrize("fault", [flipped, broken_off, lambda piece, context: []])
def test_a_faulty_transfer_resumes_at_the_expert_that_it_spoiled(router, fault):
    router.network = with_fault(fault, iter([15] * 5))
    worker = router.fetching_worker()
    worker.load(EVEN)
    assert 8 < fetched(worker) < 8 + 5
    assert outputs(worker, EVEN) == outputs(router.reading_worker(), EVEN)


def test_transfers_that_are_always_damaged_are_an_error_and_leave_nothing(router):
    router.network = with_fault(flipped, itertools.repeat(9))
    worker = router.fetching_worker()
    with pytest.raises(
        ExpertdError, match=r"cannot fetch experts from .*expert 0 of layer 0 arrived damaged"
    ):
        worker.load(EVEN)
    assert experts_on_disk(worker) == 0


def test_a_lost_router_is_awaited_which_is_no_stall_and_holds_up_no_call(router):
    worker, expected = router.fetching_worker(slots=2), outputs(router.reading_worker(), EVERY)
    worker.load(EVEN)
    router.server.stop()
    loading = threading.Thread(target=worker.load, args=(EVERY,), daemon=True)
    loading.start()
    wait_for(lambda: worker._supply._fetcher.waits)
    assert outputs(worker, EVEN) == outputs(router.reading_worker(), EVEN)
    before = worker._supply.progress
    wait_for(lambda: worker._supply.progress != before)
    router.start()
    loading.join()
    assert fetched(worker) == 16 and outputs(worker, EVERY) == expected


def test_a_fetch_is_progress_for_a_thread_that_waits_for_it(router):
    worker, waiting = router.fetching_worker(), threading.Thread()  # It does nothing of its own.
    before = worker.activity(waiting)
    assert worker.activity(waiting) == before
    worker.load(EVEN)
    assert worker.activity(waiting) != before


def test_a_router_with_another_model_is_passed_over(serve, router, tiny, tmp_path):
    changed = serve(NativeSource(tiny, None))
    alone, worker = changed.fetching_worker(), changed.fetching_worker(router)
    changed.source = NativeSource(models.save(models.build("granitemoe", seed=1), tmp_path), None)
    changed.model.identity.fingerprint = changed.source.checkpoint.fingerprint
    assert outputs(worker, EVERY) == outputs(router.reading_worker(), EVERY)
    with pytest.raises(ExpertdError, match="the router's checkpoint is"):
        alone.load(EVEN)


@pytest.mark.parametrize(
    ("keys", "message"),
    [([(2, 0)], "no expert 0 in layer 2"), ([(0, 8)], "no expert 8 in layer 0"), ([(0, 1)] * 2, "twice")],
)
def test_a_bad_request_is_refused(router, keys, message):
    experts = [worker_pb2.ExpertId(layer=layer, expert=expert) for layer, expert in keys]
    request = router_pb2.FetchExpertsRequest(identity=router.model.identity, experts=experts)
    with open_channel(router.address, AUTH) as channel, pytest.raises(grpc.RpcError, match=message) as error:
        next(AUTH.sign(router_pb2_grpc.RouterStub(channel)).FetchExperts(request))
    assert error.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_a_router_whose_checkpoint_has_vanished_says_so(serve, tiny, tmp_path):
    worker = serve(NativeSource(shutil.copytree(tiny, tmp_path / "model"), None)).fetching_worker()
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(ExpertdError, match=r"cannot fetch experts from .*model\.safetensors vanished"):
        worker.load(EVEN)


def test_a_router_of_another_release_is_refused_clearly(router):
    router.model.identity.protocol = 999
    with pytest.raises(ExpertdError, match="the router's protocol version is 999"):
        router.fetching_worker()
    router.experts.weights_version = ""
    with pytest.raises(ExpertdError, match=r"too old to send experts; .* --model-path"):
        router.fetching_worker()


def test_each_worker_has_its_own_cache_which_is_listed_pruned_and_replaced(router):
    first, second = router.fetching_worker(), router.fetching_worker()
    first.load(EVEN)
    end(second)
    listed = [(copy.kind, copy.source, copy.size // ROOM, copy.state) for copy in inventory.copies()]
    assert listed == [("fetched", "some/model", 8, "in use"), ("fetched", "some/model", 0, "current")]
    assert [copy.path for copy in inventory.prune(current=True)] == [file_of(second).path.parent]
    end(first)
    router.experts.weights_version = "2"
    third = router.fetching_worker()
    assert [(copy.path, copy.size // ROOM) for copy in inventory.copies()] == [
        (file_of(third).path.parent, 0)
    ]


def test_progress_is_logged(router, monkeypatch, caplog):
    monkeypatch.setattr(fetch_log, "_INTERVAL_SECONDS", 0)
    with caplog.at_level(logging.INFO, "expertd.worker"):
        router.fetching_worker().load(EVEN)
    assert "fetched 3 of 8 experts: 78.2 KiB at " in caplog.text
    assert caplog.messages[-1].startswith("fetched 8 of 8 experts: 208.5 KiB at ")
