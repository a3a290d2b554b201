"""What a worker reports of itself. The fields are those of `WorkerStats` in worker.proto."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerStats:
    resident_experts: int = 0
    resident_bytes: int = 0
    rows: int = 0
    hits: int = 0
    misses: int = 0
