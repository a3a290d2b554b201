"""Where each expert is, by every worker's account."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from expertd.router.members import Plan
from expertd_protos import router_pb2


def census(plan: Plan) -> Iterator[router_pb2.ExpertState]:
    with ThreadPoolExecutor(len(plan.members)) as threads:
        reports = list(threads.map(lambda member: member.control.experts(), plan.members))
    placed = (
        (layer, *entry) for layer, owners in enumerate(plan.owners) for entry in enumerate(owners.tolist())
    )
    for number, (layer, expert, owner) in enumerate(placed):
        yield router_pb2.ExpertState(
            layer=layer,
            expert=expert,
            workers=[plan.members[owner].id],
            tier=reports[owner].tiers[number],
            rows=sum(report.rows[number] for report in reports),
            load=sum(report.loads[number] for report in reports),
        )
