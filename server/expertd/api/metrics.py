"""/metrics, for Prometheus: what this front end has seen, and the cluster's figures at each scrape."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

Json = dict[str, Any]

disable_created_metrics()  # type: ignore[no-untyped-call]
_REGISTRY = CollectorRegistry()
_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_ITL_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 15)


def _histogram(name: str, description: str, buckets: Sequence[float]) -> Histogram:
    return Histogram(f"expertd_{name}_seconds", description, buckets=buckets, registry=_REGISTRY)


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"expertd_{name}", description, labels, registry=_REGISTRY)


QUEUE = _histogram("queue", "A generation's wait at its router for a place in the batch", _LATENCY_BUCKETS)
FIRST_TOKEN = _histogram(
    "first_token", "From a request's arrival to each choice's first token", _LATENCY_BUCKETS
)
INTER_TOKEN = _histogram("inter_token", "Between two tokens of a choice", _ITL_BUCKETS)
REQUESTS = _counter("requests", "Requests that have ended; 499 means that the client left", "status")
PROMPT_TOKENS = _counter("prompt_tokens", "Tokens of prompts that have been run")
CACHED_TOKENS = _counter("prefix_hit_tokens", "Those that came from the prefix cache")
GENERATED_TOKENS = _counter("generated_tokens", "Tokens of answers")
ROUTER_FAILOVERS = _counter("router_failovers", "Routers that this front end has lost")
RESUMED = _counter("resumed_generations", "Generations that went on at another router, or a restarted one")

_ROUTER_GAUGES = {
    "running": "Generations in the batch",
    "waiting": "Generations in the queue",
    "kv_blocks": "Blocks in the KV cache",
    "kv_blocks_used": "Those that running generations hold",
}
_ROUTER_COUNTERS = {
    "steps": "Steps of the engine",
    "preemptions": "Generations that gave up their blocks",
    "worker_failovers": "Serving workers that it has lost",
    "layer_calls": "Calls to the experts for single layers, each for any number of requests",
    "placements": "Placements that it has carried out",
    "drafted_tokens": "Tokens of drafts that steps have verified",
    "accepted_tokens": "Tokens of drafts that were right",
}
_WORKER_GAUGES = {
    "experts": "Experts placed on it",
    "resident_experts": "Experts in fast memory",
    "resident_bytes": "Bytes of experts in fast memory",
    "budget_bytes": "The most bytes of experts that it may hold",
    "pinned_bytes": "Bytes of experts in pinned host memory",
    "fetch_cache_bytes": "Bytes of fetched experts on its disk",
}
_WORKER_COUNTERS = {
    "rows": "(row, expert) pairs computed",
    "round_trips": "Calls from routers",
    "round_trip_seconds": "From each call's post until its reply was collected",
    "hits": "Experts that a call needed and found resident",
    "misses": "Experts that a call needed and did not find resident",
    "evictions": "Experts that left fast memory",
    "loaded_bytes": "Bytes moved into fast memory",
    "cold_bytes": "Bytes of experts computed outside fast memory",
    "stalled_seconds": "Time that calls waited for experts' bytes",
    "fetched_bytes": "Bytes of experts fetched from routers",
}


class _Snapshot(Collector):
    def __init__(self, cluster: Json, experts: Sequence[Json]) -> None:
        self._cluster, self._experts = cluster, experts

    def collect(self) -> Iterator[Metric]:
        cluster = self._cluster
        routers, workers = cluster["routers"], cluster["workers"]
        yield GaugeMetricFamily("expertd_ready", "1 while a request can be served", cluster["ready"])
        yield GaugeMetricFamily("expertd_routers", "Routers that answer", len(routers))
        ready = sum(worker["state"] == "ready" for worker in workers)
        yield GaugeMetricFamily("expertd_workers", "Workers that are ready", ready)
        yield from _families("router", {"router": "address"}, routers, _ROUTER_GAUGES, _ROUTER_COUNTERS)
        yield from _families("worker", {"worker": "id"}, workers, _WORKER_GAUGES, _WORKER_COUNTERS)
        if self._experts:
            labels = {"layer": "layer", "expert": "expert"}
            gauges = {"resident": "1 while it is in fast memory", "replicas": "Workers that it is placed on"}
            yield from _families("expert", labels, self._experts, gauges, {"rows": "Rows computed"})


def _families(
    subject: str,
    labels: Mapping[str, str],
    rows: Sequence[Json],
    gauges: Mapping[str, str],
    counters: Mapping[str, str],
) -> Iterator[Metric]:
    """`labels` names the field that gives each label its value."""
    for kind, fields in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
        for field, description in fields.items():
            family = kind(f"expertd_{subject}_{field}", description, labels=list(labels))
            for row in rows:
                family.add_metric([str(row[source]) for source in labels.values()], row[field])
            yield family


def render(cluster: Json, experts: Iterable[Json] = ()) -> bytes:
    """Takes what /v1/cluster and /v1/experts give."""
    rows = [
        one | {"resident": one["tier"] in ("gpu", "ram"), "replicas": len(one["workers"])} for one in experts
    ]
    return generate_latest(_REGISTRY) + generate_latest(_Snapshot(cluster, rows))
