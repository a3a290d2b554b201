"""`expertd serve --dry-run`: what each process would hold."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from expertd.config.commands import ServeConfig
from expertd.hardware.host import cpu_topology
from expertd.models.locate import locate, open_source
from expertd.planner.mtp_plan import plan_model
from expertd.planner.plan import Budget, MemoryPlan, is_short, plan, roles_of
from expertd.planner.requirements import Requirements, requirements_of
from expertd.planner.slots import streaming_slots
from expertd.runtime.sizes import format_size
from expertd.supervisor.cores import CoreLayout
from expertd.supervisor.estimate import print_estimate
from expertd.supervisor.survey import survey
from expertd.weights.checkpoint import has_weight_files
from expertd.weights.gguf.container import is_gguf
from expertd.weights.gguf.download import is_incomplete


def print_plan(config: ServeConfig) -> None:
    layout, free = survey(config)
    path = locate(config, weights=False)
    source = open_source(path, config, has_weights=_has_weights(path))
    model = requirements_of(source, config.max_batch_tokens)
    sizes, count = model.experts, model.experts.count
    each = " to ".join(dict.fromkeys(map(format_size, (min(sizes.sizes), sizes.largest))))
    experts = f"{count} experts of {each} ({format_size(sizes.bytes_for(count))})"
    print(f"{config.model}, {source.precision}: {format_size(model.dense)} of dense weights, and {experts}")
    print("Free:", ", ".join(f"{format_size(size)} on {device}" for device, size in free.items()), flush=True)

    def make_plan(one: Requirements) -> MemoryPlan:
        return plan(one, roles_of(layout, one.experts.count, config.link), free, config)

    planned = plan_model(source, config, make_plan, layout.routers)
    if planned.mtp_refusal:
        print(planned.mtp_refusal)
    elif planned.source is not source:
        print(_describe_mtp_head(planned.requirements, model))
    model, (budgets, kv) = planned.requirements, planned.plan
    sizes, count = model.experts, model.experts.count

    def resident(one: Budget) -> int:
        return min(sizes.slots(one.experts).capacity, one.role.experts)

    table = Table(
        "Process", "Device", "Overhead", "Dense", "KV cache", "Experts", "Resident", "Pinned", box=box.SIMPLE
    )
    for one in budgets:
        held = one.overhead, one.dense, one.kv, min(sizes.bytes_for(resident(one)), one.experts), one.pinned
        *cells, pinned = (format_size(size) if size else "" for size in held)
        share = f"{resident(one)} of {one.role.experts}" if one.role.experts else ""
        table.add_row(one.role.name, one.role.device, *cells, share, pinned)
    Console(width=120).print(table)
    cores = CoreLayout.of(cpu_topology(), layout, config.threads)
    for line in cores.describe():
        print(f"{line[0].upper()}{line[1:]}.")
    local = min(resident(one) for one in budgets if one.role.router)  # Routers' own workers hold the same.
    offloaded = count - local - sum(resident(one) for one in budgets if not one.role.router)
    how = (
        f"with {offloaded} experts ({format_size(sizes.bytes_for(offloaded))}) offloaded"
        if offloaded
        else "whole"
    )
    if kv and any(is_short(model, one) for one in budgets):
        print(f"A step has up to {model.max_batch_tokens} tokens.")
    if short := [one for one in budgets if one.role.device != "cpu" and is_short(model, one)]:
        pools = sizes.slots(max(one.experts for one in short)).pools
        borrowed = sum(pool.size * streaming_slots(len(pool.slots), max(sizes.counts)) for pool in pools)
        print(f"A large step streams experts through {format_size(borrowed)} of a GPU's slots.")
    if idle := sum(one.idle for one in budgets):
        print(f"While the GPUs are idle, their experts take up to {format_size(idle)} of pinned memory.")
    if kv and kv.pools.slots:
        slots = kv.pools.slots
        print(f"Recurrent state has {slots} slots: two for each running request, and the rest for snapshots.")
    print(f"It fits {how}." + (f" A request may have {kv.max_model_len} tokens." if kv else ""))
    if config.wants_estimate:
        print_estimate(
            config, source, model, budgets, free, divides_cores=any(map(cores.confinement, cores.workers))
        )


def _describe_mtp_head(with_head: Requirements, without: Requirements) -> str:
    count, size = with_head.experts.counts[-1], with_head.experts.sizes[-1]
    return (
        f"The MTP head adds {format_size(with_head.dense - without.dense)} of dense weights, "
        f"{count} experts of {format_size(size)}, and a layer to the KV cache."
    )


def _has_weights(path: Path) -> bool:
    """Without them, the plan rests on the config or the header alone."""
    return not is_incomplete(path) if is_gguf(path) else has_weight_files(path)
