"""Where each expert is, by every worker's account."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from expertd.router.cluster.table import RoutingTable
from expertd.weights.experts import expert_ids
from expertd_protos import router_pb2

_FASTEST_FIRST = ["gpu", "ram", "pinned", "disk"]


def census(layers: Sequence[int], table: RoutingTable) -> Iterator[router_pb2.ExpertState]:
    with ThreadPoolExecutor(len(table.members)) as threads:
        reports = list(threads.map(lambda member: member.control.experts(), table.members))
    keys = expert_ids(layers)
    for number, ((layer, expert), column) in enumerate(zip(keys, table.placed.T.tolist(), strict=True)):
        holders = [index for index, holds in enumerate(column) if holds]
        yield router_pb2.ExpertState(
            layer=layer,
            expert=expert,
            workers=[table.members[index].id for index in holders],
            tier=min((reports[index].tiers[number] for index in holders), key=_FASTEST_FIRST.index),
            rows=sum(report.rows[number] for report in reports),
            load=sum(report.loads[number] for report in reports),
        )
