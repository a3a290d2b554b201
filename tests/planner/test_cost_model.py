"""The cost model on given rates, against sums that can be done by hand."""

from dataclasses import replace

import pytest

from expertd.planner import cost_model
from expertd.planner.cost_model import ExpertHost, HostRates, KernelRates, decode_time, prefill_time
from expertd.planner.workload import ModelWorkload
from tests.support.traces import replay

# An expert takes 0.1 ms for one row, 10 ms for its 128 rows of a prefill, and 20 ms to read.
WORK = ModelWorkload(
    sublayers=0,
    projection_bytes=10**8,
    projection_flops=10**8,
    head_bytes=0,
    layers=10,
    experts=320,
    top_k=8,
    expert_bytes=1e6,
    expert_flops=1e6,
    link_bytes=1e4,
)
RATES = HostRates(KernelRates(1e10, 1e11), KernelRates(1e10, 1.28e10), disk=5e7)
WHOLE, BANDWIDTH = ExpertHost(placed=320, capacity=320, page_cache=0), 1e7
REMOTE = replace(WHOLE, round_trip=2e-3, remote=True)


def decode_layer(*hosts):
    """In milliseconds."""
    total, router = decode_time(WORK, RATES, hosts, BANDWIDTH)
    return 1e3 * (total - router) / WORK.layers


def prefill_layer(*hosts, work=WORK):
    total, router = prefill_time(work, RATES, hosts, BANDWIDTH)
    return 1e3 * 512 * (total - router) / work.layers


def test_a_resident_token_reads_the_dense_weights_and_its_experts_once():
    assert decode_time(WORK, RATES, [WHOLE], BANDWIDTH) == pytest.approx((0.018, 0.01))
    assert decode_time(replace(WORK, head_bytes=10**8), RATES, [WHOLE], BANDWIDTH).router == pytest.approx(
        0.02
    )
    assert decode_layer(replace(WHOLE, speed=2)) == pytest.approx(0.4)


def test_a_remote_host_adds_a_round_trip_and_one_row_to_a_layer():
    assert decode_layer(replace(WHOLE, placed=0), REMOTE) == pytest.approx(0.8 + 2 + 1)


def test_a_layer_waits_for_its_slowest_host():
    half = replace(WHOLE, placed=160)
    assert decode_layer(half, half) == pytest.approx(0.509, rel=0.02)  # the larger side of 8 coins is 5.09
    assert decode_layer(half, replace(half, speed=0.01)) == pytest.approx(40, rel=0.03)


def test_a_miss_costs_a_read_unless_the_page_cache_holds_it():
    none = replace(WHOLE, capacity=0)
    assert decode_layer(none) == pytest.approx(160, rel=0.01)
    assert decode_layer(replace(none, page_cache=160 * 10**6)) == pytest.approx(40, rel=0.03)
    assert decode_layer(replace(none, page_cache=320 * 10**6)) == pytest.approx(1.6)


def test_decode_misses_as_often_as_the_real_cache_does():
    misses = 8 * (1 - replay(384).hit_rate)
    assert decode_layer(replace(WHOLE, capacity=160)) == pytest.approx(20 * misses, rel=0.1)


def test_each_step_of_a_prefill_reads_each_missing_expert_once(monkeypatch):
    monkeypatch.setattr(cost_model, "_MISS_OVERLAP", 0)
    assert prefill_layer(WHOLE) == pytest.approx(320)
    assert prefill_layer(replace(WHOLE, capacity=0)) == pytest.approx(320 + 640)
    assert prefill_layer(replace(WHOLE, capacity=0), work=replace(WORK, prefill_steps=2)) == pytest.approx(
        1600
    )
    assert prefill_layer(replace(WHOLE, capacity=240)) == pytest.approx(320.8)  # residents hide the reads


def test_remote_hosts_share_the_link_and_overlap_only_a_router_that_has_no_experts():
    half, layer = replace(REMOTE, placed=160), 160 + 2
    rows = 512 * (1 - 0.5**8)  # each takes 1 ms
    assert prefill_layer(replace(WHOLE, placed=160), half) == pytest.approx(layer + rows)
    overlapped = prefill_time(WORK, RATES, [replace(WHOLE, placed=0), half, half], BANDWIDTH)
    assert 1e3 * 512 * overlapped.total / WORK.layers == pytest.approx(layer + 2 * rows)
