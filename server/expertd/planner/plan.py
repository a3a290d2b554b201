"""The memory planner: shares each device between the processes on it. It measures and allocates nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from expertd.config.groups import MemoryConfig
from expertd.hardware.topology import DeviceLayout, router_name
from expertd.models.state import PoolSizes, blocks_for
from expertd.planner.kv_cache import MAX_RUNNING, MODEST_CONTEXT, MODEST_SEQUENCES, USUAL_SEQUENCES
from expertd.planner.requirements import Requirements
from expertd.runtime.errors import ExpertdError
from expertd.runtime.sizes import format_size
from expertd.weights.experts import WAVE_BYTES

MIB, GIB = 1 << 20, 1 << 30
# What a process takes before any weights: with torch; without it; and CUDA's, on the device and on the host.
_TORCH, _LIGHT, _CUDA, _CUDA_HOST = 320 * MIB, 64 * MIB, GIB, GIB
_FRONT_END = 256 * MIB  # It has no torch, but a tokenizer, and its clients' bodies.
NCCL_LINK_BYTES = 256 * MIB  # an estimate of what one communicator takes on the GPU at each end
_HEADROOM = 0.1  # of free memory, which defaults leave alone. On a host it is the page cache's.
_CPU_KV = 4 * GIB  # or one whole context if that is more, since a CPU serves few long requests at once
_MIN_CONTEXT = 2048  # the KV cache that is worth the headroom
_STAGING_SLOTS = 2


@dataclass(frozen=True)
class WorkerLimits:
    """Memory limits of one worker, and the CPU threads that compute a GPU's misses."""

    expert_memory: int | None = None
    host_memory: int = 0
    idle_offload: float = 0.0
    threads: int | None = None
    neighbours: int = 1  # the workers that share its host's page cache, itself included


class Role(NamedTuple):
    name: str
    device: str
    router: bool = False
    experts: int = 0  # how many will be placed on it
    runtime: int = _TORCH  # what it takes on a CPU before any weights
    nccl_links: int = 0


@dataclass(frozen=True)
class Budget:
    """One process's memory, in bytes on its device. `pinned` is on the host."""

    role: Role
    overhead: int
    dense: int = 0
    kv: int = 0
    experts: int = 0
    pinned: int = 0
    idle: int = 0  # pinned too, but only while its experts are idle

    @property
    def host_memory(self) -> int:
        return self.pinned + self.idle


class KVBudget(NamedTuple):
    pools: PoolSizes
    idle_limit: int  # see `BlockPool`
    max_model_len: int
    window: int = 0


class MemoryPlan(NamedTuple):
    budgets: list[Budget]  # in the order of the roles
    kv: KVBudget | None  # of the router with the shortest context, which is the one that is served


def cores_for_each(gpu_workers: int, cores: int) -> int:
    """A host's GPU workers compute their misses at the same moment, so they divide its cores."""
    return max(cores // max(gpu_workers, 1), 1)


def uses_nccl(link: str, *devices: str) -> bool:
    """Whether `--link` gives NCCL to processes on these devices."""
    return link in ("auto", "nccl") and "cpu" not in devices


def roles_of(layout: DeviceLayout, experts: int, link: str) -> list[Role]:
    """Lists all that `expertd serve` starts: each router, each worker, and the front end.

    A local worker serves only its own router, so each holds all the experts that the shared workers do not.
    """
    local = int(layout.local_workers > 0)
    count = local + len(layout.workers)
    counts = [len(range(index, experts, count)) for index in range(count)]
    light = "cpu" in layout.routers and link in ("auto", "shm")

    def nccl_links(device: str, peers: Sequence[str]) -> int:
        return sum(uses_nccl(link, device, peer) for peer in peers)

    routers = [
        Role(
            router_name(index, len(layout.routers)),
            device,
            router=True,
            experts=counts[0] if local else 0,
            nccl_links=nccl_links(device, layout.workers),
        )
        for index, device in enumerate(layout.routers)
    ]
    workers = [
        Role(
            f"worker {index}",
            device,
            experts=placed,
            runtime=_LIGHT if light else _TORCH,
            nccl_links=nccl_links(device, layout.routers),
        )
        for index, (device, placed) in enumerate(zip(layout.workers, counts[local:], strict=True))
    ]
    return [*routers, *workers, Role("front end", "cpu", runtime=_FRONT_END)]


def plan(
    model: Requirements, roles: Sequence[Role], free: Mapping[str, int], config: MemoryConfig
) -> MemoryPlan:
    """`free` has the bytes of each device, and of the host as `cpu`. Raises if the roles cannot fit."""
    model.experts.check(config.expert_memory)
    if not model.kv.context and (config.kv_memory or config.max_model_len):
        raise ExpertdError("--kv-memory and --max-model-len are for language models, not for single layers")
    if config.max_model_len and config.max_model_len > model.kv.context:
        raise ExpertdError(
            f"--max-model-len is {config.max_model_len}, but the model's context is {model.kv.context}"
        )

    def on(device: str) -> list[Budget]:
        return [_fixed(model, role) for role in roles if role.device == device]

    gpus = {role.device for role in roles} - {"cpu"}
    on_gpus = [one for gpu in gpus for one in _share_device(model, on(gpu), gpu, free[gpu], config)]
    cuda = _CUDA_HOST * len(on_gpus)
    unclaimed = max(free["cpu"] - cuda - sum(one.overhead + one.dense for one in on("cpu")), 0)
    most_pinned = unclaimed // 2 if config.host_memory is None else config.host_memory
    on_gpus = _pin(model, on_gpus, most_pinned)
    pinned = sum(one.pinned for one in on_gpus)
    on_host = _share_device(model, on("cpu"), "cpu", free["cpu"], config, cuda, pinned)
    if config.idle_offload:
        left = int(free["cpu"] * (1 - _HEADROOM)) - cuda - sum(_held(model, one) for one in on_host)
        on_gpus = _make_room_for_idle(model, on_gpus, max(min(most_pinned, left) - pinned, 0))
    by_role = {one.role: one for one in on_gpus + on_host}
    budgets = [by_role[role] for role in roles]
    caches = filter(None, (kv_budget(model, one, config) for one in budgets))
    return MemoryPlan(budgets, min(caches, key=lambda kv: kv.max_model_len, default=None))


def is_short(model: Requirements, one: Budget) -> bool:
    """Whether it must offload some of its experts."""
    return one.experts < model.experts.bytes_for_placed(one.role.experts)


def _fixed(model: Requirements, role: Role) -> Budget:
    runtime = _CUDA if role.device != "cpu" else role.runtime
    overhead = runtime + role.nccl_links * NCCL_LINK_BYTES + (model.worker_scratch if role.experts else 0)
    if role.experts and role.device == "cpu":  # It stages at least two experts, however large.
        overhead += max(_STAGING_SLOTS * model.experts.largest - WAVE_BYTES, 0)
    if not role.router:
        return Budget(role, overhead)
    graphs = 0 if role.device == "cpu" else model.graph_scratch
    return Budget(role, overhead + model.router_scratch + graphs, model.dense)


def _share_device(
    model: Requirements,
    here: list[Budget],
    device: str,
    free: int,
    config: MemoryConfig,
    cuda: int = 0,
    pinned: int = 0,
) -> list[Budget]:
    """Fixed requirements and options come first, then a modest KV cache, then experts, then more KV cache."""
    fixed = cuda + pinned + sum(one.overhead + one.dense for one in here)
    placed = [one.role.experts for one in here if one.role.experts]
    allowed, most = model.experts.slots(config.expert_memory).nbytes, max(placed, default=0)
    wanted = len(placed) * min(allowed, model.experts.bytes_for_placed(most))
    each = min(allowed, model.experts.bytes_for(most)) if config.expert_memory else model.experts.largest
    min_experts = len(placed) * each
    routers = sum(one.role.router for one in here)
    min_kv = routers * _min_kv(model, config) if routers else 0
    if fixed + min_kv + min_experts > free:
        parts = {
            "dense weights and the processes": fixed - pinned,
            "the KV cache" if config.kv_memory is None else "--kv-memory": min_kv,
            "experts" if config.expert_memory is None else "--expert-memory": min_experts,
            "--host-memory": pinned,
        }
        listed = ", ".join(f"{format_size(size)} for {name}" for name, size in parts.items() if size)
        raise ExpertdError(
            f"it does not fit: {device} has {format_size(free)} free, but needs at least {listed}"
        )

    spare = max(int(free * (1 - _HEADROOM)) - fixed, 0)
    kv = min_kv  # for all the routers, which divide it equally
    if min_kv and config.kv_memory is None:
        context = config.max_model_len or model.kv.context
        few, usual, all_running = (
            model.kv.bounded_bytes(count, context)
            for count in (MODEST_SEQUENCES, USUAL_SEQUENCES, MAX_RUNNING)
        )
        modest = routers * model.kv.budget_for(min(model.kv.context, MODEST_CONTEXT), few)
        modest = min(spare // 4, modest, spare - min_experts)
        if device == "cpu":
            max_kv = max(_CPU_KV, model.kv.budget_for(context, max(usual, min(all_running, _CPU_KV))))
        else:
            max_kv = MAX_RUNNING * model.kv.bytes_for(context)
        usable = routers * model.kv.bytes_for(min(model.kv.context, _MIN_CONTEXT))
        usable = min(usable, free - fixed - min_experts)
        kv = max(min_kv, usable, min(routers * max_kv, max(modest, spare - wanted)))
    budget = config.expert_memory or max((spare - kv) // max(len(placed), 1), model.experts.largest)
    budget = model.experts.slots(budget).nbytes
    return [
        replace(one, kv=kv // routers if one.role.router else 0, experts=budget if one.role.experts else 0)
        for one in here
    ]


def _pin(model: Requirements, workers: list[Budget], cap: int) -> list[Budget]:
    """Each gets staging slots. Those that must offload share the rest, up to a copy of all their experts."""
    experts = model.experts
    whole = {one: experts.bytes_for_placed(one.role.experts) for one in workers}
    short = [one for one in workers if is_short(model, one)]
    staging = experts.largest * min(_STAGING_SLOTS, cap // experts.largest // max(len(workers), 1))
    each = experts.slots((cap - staging * len(workers)) // max(len(short), 1)).nbytes
    return [replace(one, pinned=staging + (min(each, whole[one]) if one in short else 0)) for one in workers]


def _make_room_for_idle(model: Requirements, workers: list[Budget], room: int) -> list[Budget]:
    """Those that hold all their experts share what nothing else needs of the host's memory."""
    whole = {one: model.experts.bytes_for_placed(one.role.experts) for one in workers}
    fitting = [one for one in workers if not is_short(model, one)]
    each = model.experts.slots(room // max(len(fitting), 1)).nbytes
    return [replace(one, idle=min(each, whole[one])) if one in fitting else one for one in workers]


def _held(model: Requirements, one: Budget) -> int:
    experts = min(one.experts, model.experts.bytes_for_placed(one.role.experts))
    return one.overhead + one.dense + one.kv + experts


def _min_kv(model: Requirements, config: MemoryConfig) -> int:
    needed = model.kv.bytes_for(config.max_model_len or 1)
    if config.kv_memory is not None and config.kv_memory < needed:
        what = f"--max-model-len {config.max_model_len}" if config.max_model_len else "one block"
        raise ExpertdError(
            f"--kv-memory is {format_size(config.kv_memory)}, but {what} takes {format_size(needed)}"
        )
    return config.kv_memory or needed


def kv_budget(model: Requirements, router: Budget, config: MemoryConfig) -> KVBudget | None:
    """None for a process that keeps no KV cache."""
    if not (router.role.router and model.kv.context):
        return None
    pools, context = (
        model.kv.pools(router.kv, config.max_model_len),
        config.max_model_len or model.kv.longest(router.kv),
    )
    if not model.kv.state.full:  # its blocks only count tokens
        idle_limit = blocks_for(context)
    elif (
        router.role.device == "cpu" and config.kv_memory is None and not (pools.slots or pools.window_blocks)
    ):
        idle_limit = pools.blocks // 8
    else:  # The memory is set aside in any case, or losing a prefix's last block would lose all of it.
        idle_limit = pools.blocks
    return KVBudget(pools, idle_limit, context, model.kv.state.window)
