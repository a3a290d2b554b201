"""`expertd serve --dry-run`: what each process would hold."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from expertd.hardware.topology import HostState
from expertd.layers.conversion import settled
from expertd.layers.folder import is_converted
from expertd.layers.loading import needs_of_layers
from expertd.layers.settings import SettingOverrides
from expertd.models.source import is_native, refuse_to_quantize
from expertd.models.spec import read_spec
from expertd.planner.plan import Budget, MemoryConfig, plan, roles_of
from expertd.planner.requirements import needs_of
from expertd.runtime.sizes import format_size
from expertd.weights.checkpoint import Checkpoint
from expertd_kernels import Format


def print_plan(
    model: str,
    folder: Path,
    backend: str,
    host: HostState,
    link: str,
    memory: MemoryConfig,
    max_batch_tokens: int,
    given: SettingOverrides,
    quantize: Format | None,
) -> None:
    layout, free = host
    if is_converted(folder):
        refuse_to_quantize(quantize, "single layers")
        entries, checkpoint = settled(folder, given), Checkpoint(folder)
        requirements = needs_of_layers(entries, [entry.experts(checkpoint) for entry in entries], checkpoint)
        precision = checkpoint.precision
    elif is_native(folder, backend):
        spec = read_spec(folder, quantize)
        requirements, precision = needs_of(spec, spec.format, max_batch_tokens), quantize or spec.format
        precision += f" with experts in {spec.quantization.format}" if spec.quantization else ""
    else:
        from expertd.models.hf.meta_model import MetaModel

        refuse_to_quantize(quantize, "one that runs through transformers")
        meta = MetaModel(folder)
        requirements, precision = meta.requirements(max_batch_tokens), f"{meta.format}, through transformers"
    experts = f"{requirements.experts} experts of {format_size(requirements.expert)}"
    experts += f" ({format_size(requirements.experts * requirements.expert)})"
    print(f"{model}, {precision}: {format_size(requirements.dense)} of dense weights, and {experts}")
    print("Free:", ", ".join(f"{format_size(size)} on {device}" for device, size in free.items()), flush=True)
    budgets, kv = plan(requirements, roles_of(layout, requirements.experts, link), free, memory)

    def resident(one: Budget) -> int:
        return min(one.experts // requirements.expert, one.role.experts)

    table = Table(
        "Process", "Device", "Overhead", "Dense", "KV cache", "Experts", "Resident", "Pinned", box=box.SIMPLE
    )
    for one in budgets:
        sizes = one.overhead, one.dense, one.kv, resident(one) * requirements.expert, one.pinned
        *cells, pinned = (format_size(size) if size else "" for size in sizes)
        share = f"{resident(one)} of {one.role.experts}" if one.role.experts else ""
        table.add_row(one.role.name, one.role.device, *cells, share, pinned)
    Console(width=120).print(table)
    offloaded = requirements.experts - sum(map(resident, budgets))
    how = (
        f"with {offloaded} experts ({format_size(offloaded * requirements.expert)}) offloaded"
        if offloaded
        else "whole"
    )
    print(f"It fits {how}." + (f" A request may have {kv.max_model_len} tokens." if kv else ""))
