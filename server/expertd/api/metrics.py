"""/metrics, in Prometheus's format. The figures are the cluster's own, fetched at each scrape."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from expertd_protos import router_pb2

_WORKER_GAUGES = {
    "resident_experts": "Experts in fast memory",
    "resident_bytes": "Bytes of experts in fast memory",
    "budget_bytes": "The most bytes of experts that it may hold",
    "pinned_bytes": "Bytes of experts in pinned host memory",
}
_WORKER_COUNTERS = {
    "rows": "(row, expert) pairs computed",
    "hits": "Experts that a call needed and found resident",
    "misses": "Experts that a call needed and did not find resident",
    "evictions": "Experts that left fast memory",
    "loaded_bytes": "Bytes moved into fast memory",
    "cold_bytes": "Bytes of experts computed outside fast memory",
    "stalled_seconds": "Time that calls waited for experts' bytes",
}


class _Snapshot(Collector):
    def __init__(self, cluster: router_pb2.Cluster) -> None:
        self._cluster = cluster

    def collect(self) -> Iterator[Metric]:
        workers = self._cluster.workers
        yield GaugeMetricFamily("expertd_ready", "1 while a request can be served", self._cluster.ready)
        placed = GaugeMetricFamily("expertd_worker_experts", "Experts placed on it", labels=["worker"])
        for worker in workers:
            placed.add_metric([worker.id], worker.experts)
        yield placed
        for kind, fields in ((GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS)):
            for field, meaning in fields.items():
                family = kind(f"expertd_worker_{field}", meaning, labels=["worker"])
                for worker in workers:
                    family.add_metric([worker.id], getattr(worker.stats, field))
                yield family


def render(cluster: router_pb2.Cluster) -> bytes:
    return generate_latest(_Snapshot(cluster))
