"""What a worker reports of itself. worker.proto has messages with the same fields, and explains them."""

from dataclasses import dataclass

# The call by which workers' speeds are compared: this many experts, each with this many rows.
MEASURED_EXPERTS, MEASURED_ROWS = 8, 4
# The time over which an expert's load is averaged.
LOAD_SECONDS = 30.0


@dataclass(frozen=True)
class WorkerStats:
    resident_experts: int = 0
    resident_bytes: int = 0
    rows: int = 0
    hits: int = 0
    misses: int = 0
    capacity: int = 0
    budget_bytes: int = 0
    pinned_bytes: int = 0
    evictions: int = 0
    loaded_bytes: int = 0
    cold_bytes: int = 0
    stalled_seconds: float = 0.0
    placement: int = 0
    rebalancer: str = ""
    draining: bool = False
    instruction_set: str = ""
    fetched_bytes: int = 0
    fetch_cache_bytes: int = 0


@dataclass(frozen=True)
class ExpertStats:
    tiers: list[str]
    rows: list[int]
    loads: list[float]
    placed: list[bool]
    placement: int
