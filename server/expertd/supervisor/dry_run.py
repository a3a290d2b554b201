"""`expertd serve --dry-run`: what each process would hold."""

from rich import box
from rich.console import Console
from rich.table import Table

from expertd.memory import Allotment, Wishes, plan, roles_of
from expertd.models import hub
from expertd.models.needs import needs_of
from expertd.models.spec import read_spec
from expertd.sizes import format_size
from expertd.topology import HostState


def print_plan(model: str, host: HostState, link: str, wishes: Wishes, step_tokens: int) -> None:
    layout, free = host
    spec = read_spec(hub.locate(model, weights=False))
    needs = needs_of(spec, spec.format, step_tokens)
    experts = f"{needs.experts} experts of {format_size(needs.expert)}"
    experts += f" ({format_size(needs.experts * needs.expert)})"
    print(f"{model}, {spec.format}: {format_size(needs.dense)} of dense weights, and {experts}")
    print("Free:", ", ".join(f"{format_size(size)} on {device}" for device, size in free.items()), flush=True)
    allotments, kv = plan(needs, roles_of(layout, needs.experts, link), free, wishes)
    assert kv

    def resident(one: Allotment) -> int:
        return min(one.experts // needs.expert, one.role.experts)

    table = Table(
        "Process", "Device", "Overhead", "Dense", "KV cache", "Experts", "Resident", "Pinned", box=box.SIMPLE
    )
    for one in allotments:
        sizes = one.overhead, one.dense, one.kv, resident(one) * needs.expert, one.pinned
        *cells, pinned = (format_size(size) if size else "" for size in sizes)
        share = f"{resident(one)} of {one.role.experts}" if one.role.experts else ""
        table.add_row(one.role.name, one.role.device, *cells, share, pinned)
    Console(width=120).print(table)
    offloaded = needs.experts - sum(map(resident, allotments))
    how = (
        f"with {offloaded} experts ({format_size(offloaded * needs.expert)}) offloaded"
        if offloaded
        else "whole"
    )
    print(f"It fits {how}. A request may have {kv.max_model_len} tokens.")
