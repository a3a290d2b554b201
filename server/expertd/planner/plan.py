"""The memory planner: shares each device between the processes on it. It measures and allocates nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from expertd.hardware.topology import DeviceLayout, has_local_worker
from expertd.planner.requirements import MAX_RUNNING, Requirements
from expertd.runtime.errors import ExpertdError
from expertd.runtime.sizes import format_size
from expertd_kernels import BLOCK_TOKENS

MIB, GIB = 1 << 20, 1 << 30
# What a process takes before any weights: with torch; without it; and CUDA's, on the device and on the host.
_TORCH, _LIGHT, _CUDA, _CUDA_HOST = 320 * MIB, 64 * MIB, GIB, GIB
_HEADROOM = 0.1  # of free memory, which defaults leave alone. On a host it is the page cache's.
_CPU_KV = 4 * GIB  # the most by default, since a CPU serves few long requests at once
_MODEST_CONTEXT = 32768  # the KV cache that is worth offloading experts for
_MIN_CONTEXT = 2048  # and the one that is worth the headroom
_STAGING_SLOTS = 2


@dataclass(frozen=True)
class MemoryConfig:
    """The options. None leaves one to the planner."""

    kv_memory: int | None = None
    max_model_len: int | None = None
    expert_memory: int | None = None  # for each worker
    host_memory: int | None = None  # pinned, for all the host's GPU workers


@dataclass(frozen=True)
class WorkerLimits:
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
class Budget:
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


class MemoryPlan(NamedTuple):
    budgets: list[Budget]  # in the order of the roles
    kv: KVBudget | None


def slots_for(budget: int | None, expert: int, experts: int) -> int:
    if budget is not None and budget < expert:
        raise ExpertdError(
            f"--expert-memory is {format_size(budget)}, but one expert takes {format_size(expert)}"
        )
    return experts if budget is None else min(budget // expert, experts)


def roles_of(layout: DeviceLayout, experts: int, link: str) -> list[Role]:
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


def plan(
    requirements: Requirements, roles: Sequence[Role], free: Mapping[str, int], memory: MemoryConfig
) -> MemoryPlan:
    """`free` has the bytes of each device, and of the host as `cpu`. Raises if the roles cannot fit."""
    slots_for(memory.expert_memory, requirements.expert, requirements.experts)
    if not requirements.kv_block and (memory.kv_memory or memory.max_model_len):
        raise ExpertdError("--kv-memory and --max-model-len are for language models, not for single layers")
    if memory.max_model_len and memory.max_model_len > requirements.context:
        raise ExpertdError(
            f"--max-model-len is {memory.max_model_len}, but the model's context is {requirements.context}"
        )

    def on(device: str) -> list[Budget]:
        return [_fixed(requirements, role) for role in roles if role.device == device]

    gpus = {role.device for role in roles} - {"cpu"}
    on_gpus = [one for gpu in gpus for one in _share_device(requirements, on(gpu), gpu, free[gpu], memory)]
    cuda = _CUDA_HOST * len(on_gpus)
    unclaimed = max(free["cpu"] - cuda - sum(one.overhead + one.dense for one in on("cpu")), 0)
    on_gpus = _pin(
        requirements, on_gpus, unclaimed // 2 if memory.host_memory is None else memory.host_memory
    )
    on_host = _share_device(
        requirements, on("cpu"), "cpu", free["cpu"], memory, cuda, sum(one.pinned for one in on_gpus)
    )
    by_role = {one.role: one for one in on_gpus + on_host}
    router = next((one for one in by_role.values() if one.role.router), None)
    return MemoryPlan(
        [by_role[role] for role in roles],
        _kv_budget(requirements, router, memory) if router and requirements.kv_block else None,
    )


def _fixed(requirements: Requirements, role: Role) -> Budget:
    runtime = _CUDA if role.device != "cpu" else _LIGHT if role.light else _TORCH
    scratch = requirements.router_scratch * role.router + requirements.worker_scratch * bool(role.experts)
    return Budget(role, runtime + scratch, requirements.dense * role.router)


def _share_device(
    requirements: Requirements,
    here: list[Budget],
    device: str,
    free: int,
    memory: MemoryConfig,
    cuda: int = 0,
    pinned: int = 0,
) -> list[Budget]:
    """Fixed needs and options come first, then a modest KV cache, then experts, then more KV cache."""
    fixed = cuda + pinned + sum(one.overhead + one.dense for one in here)
    placed = [one.role.experts for one in here if one.role.experts]
    slots = slots_for(memory.expert_memory, requirements.expert, max(placed, default=0))
    least_experts = len(placed) * requirements.expert * (1 if memory.expert_memory is None else slots)
    least_kv = _least_kv(requirements, memory) if any(one.role.router for one in here) else 0
    if fixed + least_kv + least_experts > free:
        parts = {
            "dense weights and the processes": fixed - pinned,
            "the KV cache" if memory.kv_memory is None else "--kv-memory": least_kv,
            "experts" if memory.expert_memory is None else "--expert-memory": least_experts,
            "--host-memory": pinned,
        }
        listed = ", ".join(f"{format_size(size)} for {name}" for name, size in parts.items() if size)
        raise ExpertdError(
            f"it does not fit: {device} has {format_size(free)} free, but needs at least {listed}"
        )

    spare, kv = max(int(free * (1 - _HEADROOM)) - fixed, 0), least_kv
    if least_kv and memory.kv_memory is None:
        modest = min(
            spare // 4,
            _kv_bytes(requirements, min(requirements.context, _MODEST_CONTEXT)),
            spare - least_experts,
        )
        most = (
            _CPU_KV
            if device == "cpu"
            else MAX_RUNNING * _kv_bytes(requirements, memory.max_model_len or requirements.context)
        )
        usable = min(
            _kv_bytes(requirements, min(requirements.context, _MIN_CONTEXT)), free - fixed - least_experts
        )
        kv = max(least_kv, usable, min(most, max(modest, spare - len(placed) * slots * requirements.expert)))
    budget = memory.expert_memory or max((spare - kv) // max(len(placed), 1), requirements.expert)
    budget = slots_for(budget, requirements.expert, requirements.experts) * requirements.expert
    return [replace(one, kv=kv * one.role.router, experts=budget * bool(one.role.experts)) for one in here]


def _pin(requirements: Requirements, workers: list[Budget], cap: int) -> list[Budget]:
    """Each gets staging slots. Those that must offload share the rest, up to a copy of all their experts."""
    short = [one for one in workers if one.experts < one.role.experts * requirements.expert]
    staging = min(_STAGING_SLOTS, cap // requirements.expert // max(len(workers), 1))
    each = (cap // requirements.expert - staging * len(workers)) // max(len(short), 1)
    return [
        replace(one, pinned=(staging + min(each, one.role.experts) * (one in short)) * requirements.expert)
        for one in workers
    ]


def _kv_bytes(requirements: Requirements, tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS) * requirements.kv_block


def _least_kv(requirements: Requirements, memory: MemoryConfig) -> int:
    needed = _kv_bytes(requirements, memory.max_model_len or 1)
    if memory.kv_memory is not None and memory.kv_memory < needed:
        what = f"--max-model-len {memory.max_model_len}" if memory.max_model_len else "one block"
        raise ExpertdError(
            f"--kv-memory is {format_size(memory.kv_memory)}, but {what} takes {format_size(needed)}"
        )
    return memory.kv_memory or needed


def _kv_budget(requirements: Requirements, router: Budget, memory: MemoryConfig) -> KVBudget:
    blocks = router.kv // requirements.kv_block
    # Memory that is set aside in any case may all be filled with idle prefixes.
    lazy = router.role.device == "cpu" and memory.kv_memory is None
    return KVBudget(
        blocks,
        blocks // 8 if lazy else blocks,
        memory.max_model_len or min(requirements.context, blocks * BLOCK_TOKENS),
    )
