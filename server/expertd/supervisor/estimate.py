"""`expertd serve --dry-run --estimate`: tokens a second on this host, and with each imagined one."""

import itertools
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from expertd.config.commands import ServeConfig
from expertd.config.groups import MemoryConfig
from expertd.config.imagined import ImaginedHost, ImaginedLink
from expertd.models.source import ModelSource, TokenPath
from expertd.planner import cost_model
from expertd.planner.cost_model import HostRates
from expertd.planner.plan import Budget, Role, plan
from expertd.planner.requirements import Requirements, served_experts
from expertd.planner.workload import PROMPT_TOKENS, ModelWorkload, workload_of
from expertd.runtime.errors import ExpertdError
from expertd.runtime.sizes import format_size
from expertd.supervisor.calibration import measure_disk, measure_kernels
from expertd.supervisor.scenario import HostWorkers, Phase, Scenario, verdict

_PHASES: dict[str, Phase] = {"decode": cost_model.decode_time, "prefill": cost_model.prefill_time}


def print_estimate(
    config: ServeConfig,
    source: ModelSource,
    model: Requirements,
    budgets: Sequence[Budget],
    free: Mapping[str, int],
    *,
    divides_cores: bool,
) -> None:
    """`budgets` and `free` are those of this host's plan, in which workers may have cores of their own."""
    print()
    if any(one.role.device != "cpu" for one in budgets) or config.kernels == "triton":
        print("There is no estimate of speed for a GPU or its kernels. --kernels cpu gives one for the CPU.")
        return
    if not (path := source.token_path()):
        print("There is no estimate of speed for single layers, or for the transformers backend.")
        return
    imagined = [_imagined_workers(model, host) for host in config.imagine_host]
    work = workload_of(path, served_experts(source), model.max_batch_tokens)
    alone = Scenario(
        work,
        _measure(config, source, path, work),
        _workers_of(model, budgets, free["cpu"]),
        _local_round_trip(config, budgets),
        link=config.imagine_link or ImaginedLink(),
    )
    if divides_cores:
        print("Assumed: its workers, each on its own cores, are together as fast as one on all of them.")
    scenarios = list(itertools.accumulate(imagined, Scenario.with_host, initial=alone))
    if imagined:
        print(f"The link: {alone.link}.")
    elif config.imagine_link:
        print("No host is on the link; add one with --imagine-host.")
    _print_speeds(config.imagine_host, scenarios)
    for number, (before, after) in enumerate(itertools.pairwise(scenarios), start=1):
        for name, phase in _PHASES.items():
            print(f"Host {number} {verdict(before, after, phase, name)}.")


def _measure(config: ServeConfig, source: ModelSource, path: TokenPath, work: ModelWorkload) -> HostRates:
    """Prints the rates too."""
    dense, experts = measure_kernels(work, path.projections, served_experts(source), config.threads)
    measured = measure_disk(source.checkpoint, source.experts(), work.top_k) if source.has_weights else None
    disk = measured or cost_model.NOMINAL_DISK
    print(
        f"Measured: this host computes experts at {experts.bytes_per_second / 1e9:.1f} GB/s in decode, "
        f"and at {experts.flops / 1e9:.0f} GFLOP/s in prefill."
    )
    if measured:
        print(f"Measured: its disk reads {disk / 1e9:.2f} GB/s.")
    else:
        why = "cannot be read with direct I/O" if source.has_weights else "are not on this host"
        print(f"Assumed: its disk reads {disk / 1e9:.2f} GB/s, since the weights {why}.")
    return HostRates(dense, experts, disk)


def _imagined_workers(model: Requirements, host: ImaginedHost) -> HostWorkers:
    """It runs one worker, which plans as one that is started by hand does."""
    role = Role("worker", "cpu", experts=model.experts.count)
    try:
        budgets = plan(model, [role], {"cpu": host.memory}, MemoryConfig()).budgets
    except ExpertdError as error:
        raise ExpertdError(f"--imagine-host {format_size(host.memory)} is too small; {error}") from error
    return _workers_of(model, budgets, host.memory, host.speed)


def _workers_of(model: Requirements, budgets: Sequence[Budget], free: int, speed: float = 1.0) -> HostWorkers:
    """One short request touches little of the KV cache or the scratch, so the page cache has that memory."""
    # A worker inside a router serves no other router, and a stream has the first.
    workers = [one for one in budgets if one.role.experts and (one is budgets[0] or not one.role.router)]
    capacities = tuple(model.experts.slots(one.experts).capacity for one in workers)
    experts = model.experts.bytes_for(min(sum(capacities), model.experts.count))
    held = experts + sum(int(cost_model.USED_OVERHEAD * one.overhead) + one.dense for one in budgets)
    return HostWorkers(capacities, max(free - held, 0), speed)


def _local_round_trip(config: ServeConfig, budgets: Sequence[Budget]) -> float:
    if all(one.role.router for one in budgets if one.role.experts):
        return 0.0
    return cost_model.GLOO_ROUND_TRIP if config.link == "gloo" else cost_model.SHM_ROUND_TRIP


def _print_speeds(hosts: Sequence[ImaginedHost], scenarios: Sequence[Scenario]) -> None:
    speeds = "Decode, 1 stream", f"Prefill, {PROMPT_TOKENS} tokens"
    table = Table("Estimate", "Experts on each host", "Offloaded", *speeds, box=box.SIMPLE)
    names = [
        f"+ host {number}: {format_size(host.memory)}"
        + (f", speed {host.speed:g}" if host.speed != 1 else "")
        for number, host in enumerate(hosts, start=1)
    ]
    for name, scenario in zip(["This host", *names], scenarios, strict=True):
        placed = ", ".join(str(host.placed) for host in scenario.hosts)
        rates = (f"{_two_digits(1 / scenario.time(phase).total)} tokens/s" for phase in _PHASES.values())
        table.add_row(name, placed, str(scenario.offloaded), *rates)
    Console(width=120).print(table)


def _two_digits(number: float) -> str:
    """An estimate has no more."""
    return f"{float(f'{number:.2g}'):,g}"
