"""Where rows go. The table follows from what the workers say they hold, so every router builds the same."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from expertd.router.cluster.member import Member
from expertd.router.placement.assignment import cover, spans
from expertd.router.placement.quotas import Speed
from expertd.router.placement.replicas import owners_of
from expertd_kernels import Host, Owners


class RoutingTable(NamedTuple):
    members: tuple[Member, ...]
    placed: Host  # bool [members, N]
    owners: list[Owners]  # for each layer
    on_host: frozenset[int]  # the members whose rows pass through the host


def build_table(
    layers: Sequence[int], warm: Sequence[Member], speeds: Mapping[Member, Speed]
) -> RoutingTable:
    """Experts that nobody holds are dealt out at once, with no warm-up: any worker can compute any expert."""
    held = np.array([member.placed for member in warm])
    staying = np.array([not member.stats.draining for member in warm])
    weights = next(w for w in (held.sum(1) * staying, staying, ~staying) if w.any())
    placed = cover(held & (staying[:, None] | ~held[staying].any(0)), weights)
    # A local worker computes while the others' replies are awaited, so it is collected first.
    used = sorted(np.flatnonzero(placed.any(1)).tolist(), key=lambda index: warm[index].link.kind != "local")
    members, placed = tuple(warm[index] for index in used), placed[used]
    costs = np.array([speeds.get(member, Speed()).typical for member in members])
    owners = [owners_of(placed[:, span], costs) for span in spans(layers)]
    return RoutingTable(
        members, placed, owners, frozenset(n for n, member in enumerate(members) if member.link.on_host)
    )
