"""The memory planner: shares each device between the processes on it. It measures and allocates nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from expertd.errors import ExpertdError
from expertd.models.needs import MOST_RUNNING, Needs
from expertd.sizes import format_size
from expertd.topology import Layout, has_local_worker
from expertd_kernels import BLOCK_TOKENS

MIB, GIB = 1 << 20, 1 << 30
# What a process takes before any weights: with torch; without it; and CUDA's, on the device and on the host.
_TORCH, _LIGHT, _CUDA, _CUDA_HOST = 320 * MIB, 64 * MIB, GIB, GIB
_HEADROOM = 0.1  # of free memory, which defaults leave alone. On a host it is the page cache's.
_CPU_KV = 4 * GIB  # the most by default, since a CPU serves few long requests at once
_MODEST_CONTEXT = 32768  # the KV cache that is worth offloading experts for
_LEAST_CONTEXT = 2048  # and the one that is worth the headroom
_STAGING_SLOTS = 2


@dataclass(frozen=True)
class Wishes:
    """The options. None leaves one to the planner."""

    kv_memory: int | None = None
    max_model_len: int | None = None
    expert_memory: int | None = None  # for each worker
    host_memory: int | None = None  # pinned, for all the host's GPU workers


@dataclass(frozen=True)
class Limits:
    """One worker's."""

    expert_memory: int | None = None
    host_memory: int = 0
    idle_offload: float = 0.0


class Role(NamedTuple):
    name: str
    device: str
    router: bool = False
    experts: int = 0  # how many will be placed on it
    light: bool = False  # it never imports torch


@dataclass(frozen=True)
class Allotment:
    """Bytes on the role's device, but for `pinned`."""

    role: Role
    overhead: int
    dense: int = 0
    kv: int = 0
    experts: int = 0
    pinned: int = 0


class KVBudget(NamedTuple):
    blocks: int
    idle_limit: int  # see `Blocks`
    max_model_len: int


class Plan(NamedTuple):
    allotments: list[Allotment]  # in the order of the roles
    kv: KVBudget | None


def slots_for(budget: int | None, expert: int, experts: int) -> int:
    if budget is not None and budget < expert:
        raise ExpertdError(
            f"--expert-memory is {format_size(budget)}, but one expert takes {format_size(expert)}"
        )
    return experts if budget is None else min(budget // expert, experts)


def roles_of(layout: Layout, experts: int, link: str) -> list[Role]:
    """All that `expertd serve` starts: the router, each worker, and the front end."""
    local = has_local_worker(layout.router, len(layout.workers))
    count = local + len(layout.workers)
    shares = [len(range(seat, experts, count)) for seat in range(count)]
    light = layout.router == "cpu" and link in ("auto", "shm")
    workers = [
        Role(f"worker {seat}", device, experts=share, light=light and device == "cpu")
        for seat, (device, share) in enumerate(zip(layout.workers, shares[local:], strict=True))
    ]
    return [Role("router", layout.router, True, shares[0] * local), *workers, Role("front end", "cpu")]


def plan(needs: Needs, roles: Sequence[Role], free: Mapping[str, int], wishes: Wishes) -> Plan:
    """`free` has the bytes of each device, and of the host as `cpu`. Raises if the roles cannot fit."""
    slots_for(wishes.expert_memory, needs.expert, needs.experts)
    if not needs.kv_block and (wishes.kv_memory or wishes.max_model_len):
        raise ExpertdError("--kv-memory and --max-model-len are for language models, not for single layers")
    if wishes.max_model_len and wishes.max_model_len > needs.context:
        raise ExpertdError(
            f"--max-model-len is {wishes.max_model_len}, but the model's context is {needs.context}"
        )

    def on(device: str) -> list[Allotment]:
        return [_fixed(needs, role) for role in roles if role.device == device]

    gpus = {role.device for role in roles} - {"cpu"}
    on_gpus = [one for gpu in gpus for one in _share_device(needs, on(gpu), gpu, free[gpu], wishes)]
    cuda = _CUDA_HOST * len(on_gpus)
    unclaimed = max(free["cpu"] - cuda - sum(one.overhead + one.dense for one in on("cpu")), 0)
    on_gpus = _pin(needs, on_gpus, unclaimed // 2 if wishes.host_memory is None else wishes.host_memory)
    on_host = _share_device(
        needs, on("cpu"), "cpu", free["cpu"], wishes, cuda, sum(one.pinned for one in on_gpus)
    )
    by_role = {one.role: one for one in on_gpus + on_host}
    router = next((one for one in by_role.values() if one.role.router), None)
    return Plan(
        [by_role[role] for role in roles],
        _kv_budget(needs, router, wishes) if router and needs.kv_block else None,
    )


def _fixed(needs: Needs, role: Role) -> Allotment:
    runtime = _CUDA if role.device != "cpu" else _LIGHT if role.light else _TORCH
    scratch = needs.router_scratch * role.router + needs.worker_scratch * bool(role.experts)
    return Allotment(role, runtime + scratch, needs.dense * role.router)


def _share_device(
    needs: Needs,
    here: list[Allotment],
    device: str,
    free: int,
    wishes: Wishes,
    cuda: int = 0,
    pinned: int = 0,
) -> list[Allotment]:
    """Fixed needs and options come first, then a modest KV cache, then experts, then more KV cache."""
    fixed = cuda + pinned + sum(one.overhead + one.dense for one in here)
    placed = [one.role.experts for one in here if one.role.experts]
    slots = slots_for(wishes.expert_memory, needs.expert, max(placed, default=0))
    least_experts = len(placed) * needs.expert * (1 if wishes.expert_memory is None else slots)
    least_kv = _least_kv(needs, wishes) if any(one.role.router for one in here) else 0
    if fixed + least_kv + least_experts > free:
        parts = {
            "dense weights and the processes": fixed - pinned,
            "the KV cache" if wishes.kv_memory is None else "--kv-memory": least_kv,
            "experts" if wishes.expert_memory is None else "--expert-memory": least_experts,
            "--host-memory": pinned,
        }
        listed = ", ".join(f"{format_size(size)} for {name}" for name, size in parts.items() if size)
        raise ExpertdError(
            f"it does not fit: {device} has {format_size(free)} free, but needs at least {listed}"
        )

    spare, kv = max(int(free * (1 - _HEADROOM)) - fixed, 0), least_kv
    if least_kv and wishes.kv_memory is None:
        modest = min(spare // 4, _kv_bytes(needs, min(needs.context, _MODEST_CONTEXT)), spare - least_experts)
        most = (
            _CPU_KV
            if device == "cpu"
            else MOST_RUNNING * _kv_bytes(needs, wishes.max_model_len or needs.context)
        )
        usable = min(_kv_bytes(needs, min(needs.context, _LEAST_CONTEXT)), free - fixed - least_experts)
        kv = max(least_kv, usable, min(most, max(modest, spare - len(placed) * slots * needs.expert)))
    budget = wishes.expert_memory or max((spare - kv) // max(len(placed), 1), needs.expert)
    budget = slots_for(budget, needs.expert, needs.experts) * needs.expert
    return [replace(one, kv=kv * one.role.router, experts=budget * bool(one.role.experts)) for one in here]


def _pin(needs: Needs, workers: list[Allotment], cap: int) -> list[Allotment]:
    """Each gets staging slots. Those that must offload share the rest, up to a copy of all their experts."""
    short = [one for one in workers if one.experts < one.role.experts * needs.expert]
    staging = min(_STAGING_SLOTS, cap // needs.expert // max(len(workers), 1))
    each = (cap // needs.expert - staging * len(workers)) // max(len(short), 1)
    return [
        replace(one, pinned=(staging + min(each, one.role.experts) * (one in short)) * needs.expert)
        for one in workers
    ]


def _kv_bytes(needs: Needs, tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS) * needs.kv_block


def _least_kv(needs: Needs, wishes: Wishes) -> int:
    needed = _kv_bytes(needs, wishes.max_model_len or 1)
    if wishes.kv_memory is not None and wishes.kv_memory < needed:
        what = f"--max-model-len {wishes.max_model_len}" if wishes.max_model_len else "one block"
        raise ExpertdError(
            f"--kv-memory is {format_size(wishes.kv_memory)}, but {what} takes {format_size(needed)}"
        )
    return wishes.kv_memory or needed


def _kv_budget(needs: Needs, router: Allotment, wishes: Wishes) -> KVBudget:
    blocks = router.kv // needs.kv_block
    # Memory that is set aside in any case may all be filled with idle prefixes.
    lazy = router.role.device == "cpu" and wishes.kv_memory is None
    return KVBudget(
        blocks,
        blocks // 8 if lazy else blocks,
        wishes.max_model_len or min(needs.context, blocks * BLOCK_TOKENS),
    )
