"""`expertd serve --dry-run`: what each process would hold."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from expertd.layers.conversion import settled
from expertd.layers.folder import is_converted
from expertd.layers.loading import needs_of_layers
from expertd.layers.settings import Given
from expertd.memory import Allotment, Wishes, plan, roles_of
from expertd.models.checkpoint import Checkpoint
from expertd.models.choice import is_native, refuse_to_quantize
from expertd.models.needs import needs_of
from expertd.models.spec import read_spec
from expertd.sizes import format_size
from expertd.topology import HostState
from expertd_kernels import Format


def print_plan(
    model: str,
    folder: Path,
    backend: str,
    host: HostState,
    link: str,
    wishes: Wishes,
    step_tokens: int,
    given: Given,
    quantize: Format | None,
) -> None:
    layout, free = host
    if is_converted(folder):
        refuse_to_quantize(quantize, "single layers")
        entries, checkpoint = settled(folder, given), Checkpoint(folder)
        needs = needs_of_layers(entries, [entry.experts(checkpoint) for entry in entries], checkpoint)
        precision = checkpoint.precision
    elif is_native(folder, backend):
        spec = read_spec(folder, quantize)
        needs, precision = needs_of(spec, spec.format, step_tokens), quantize or spec.format
        precision += f" with experts in {spec.quantisation.format}" if spec.quantisation else ""
    else:
        from expertd.models.borrowed.skeleton import Skeleton

        refuse_to_quantize(quantize, "one that runs through transformers")
        skeleton = Skeleton(folder)
        needs, precision = skeleton.needs(step_tokens), f"{skeleton.format}, through transformers"
    experts = f"{needs.experts} experts of {format_size(needs.expert)}"
    experts += f" ({format_size(needs.experts * needs.expert)})"
    print(f"{model}, {precision}: {format_size(needs.dense)} of dense weights, and {experts}")
    print("Free:", ", ".join(f"{format_size(size)} on {device}" for device, size in free.items()), flush=True)
    allotments, kv = plan(needs, roles_of(layout, needs.experts, link), free, wishes)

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
    print(f"It fits {how}." + (f" A request may have {kv.max_model_len} tokens." if kv else ""))
