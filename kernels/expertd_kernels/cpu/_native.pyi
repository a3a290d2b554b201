from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias

from expertd_kernels.fixed_point import FixedPoint
from expertd_kernels.interface import (
    Array,
    Batch,
    HeadNorms,
    Norm,
    Scan,
    Scoring,
    Selection,
    SlotBatch,
    WeightedShare,
)
from expertd_kernels.weights import Host

# In memory, or a file's descriptor, an offset, and the rows and bytes of each.
_Part: TypeAlias = Host | tuple[int, int, int, int]

class Format(Enum):
    float32 = 0  # and each other value of `expertd_kernels.Format`

class Activation(Enum):
    silu = 0
    gelu = 1
    gelu_tanh = 2
    relu = 3
    relu2 = 4
    identity = 5
    sigmoid = 6
    tanh = 7

class ClampKind(Enum):
    none = 0
    offset = 1
    swiglu = 2
    softcap = 3

class Matrix:
    rows: int
    cols: int
    def __init__(self, values: _Part, cols: int, format: Format, bias: Host | None) -> None: ...
    def scale_by(
        self,
        scales: _Part,
        format: Format,
        block_rows: int,
        block_cols: int,
        global_scale: float,
        zeros: Host | None,
    ) -> None: ...
    def use_codebook(self, entries: Host) -> None: ...
    def mark_repacked(self) -> None: ...
    def append(self, more: Matrix, /) -> None: ...

class Table:
    def __init__(
        self,
        experts: int,
        width: int,
        intermediate: int,
        out_width: int,
        gated: bool,
        activation: Activation,
        clamp: ClampKind,
        first: float,
        second: float,
        /,
    ) -> None: ...
    def put(self, expert: int, gate: Matrix | None, up: Matrix, down: Matrix) -> None: ...
    def drop(self, expert: int, /) -> None: ...

class CacheLock:
    @property
    def borrower(self) -> int: ...
    @property
    def borrowings(self) -> int: ...
    def acquire(self, blocking: bool, /) -> bool: ...
    def release(self) -> None: ...

class Residents:
    def __init__(self, lock: CacheLock, tables: Sequence[Table], resident: Host, counts: Host, /) -> None: ...

class _LinkEnd:
    call: int
    def bind(self, layout: tuple[int, ...], frame: tuple[Host, ...], /) -> None: ...
    def unbind(self) -> None: ...

class WorkerEnd(_LinkEnd):
    def serve(self) -> None: ...

class RouterEnd(_LinkEnd):
    def post(self, layer: int, share: WeightedShare, narrow: bool, /) -> bool: ...
    def collect(self) -> Host | bytes | None: ...

class Processor:
    def __init__(self, build: str, threads: int, cores: Sequence[int], /) -> None: ...
    def fixed_point(self) -> FixedPoint: ...
    def router_end(self, socket: int, epoch: int, output_sizes: Sequence[int], /) -> RouterEnd: ...
    def worker_end(self, socket: int, epoch: int, residents: Residents, /) -> WorkerEnd: ...
    def keep_cores(self) -> None: ...
    def repack(self, values: Host, cols: int, format: Format) -> bool: ...
    def embed(self, table: Matrix, tokens: Array, scale: float, /) -> Host: ...
    def linear(
        self, x: Array, weight: Matrix, norm: Norm | None, scale: float, sum: Host | None, /
    ) -> Host: ...
    def add(self, x: Array, scale: float, out: Host, /) -> None: ...
    def linear_heads(self, x: Array, weight: Matrix, out: Host, /) -> None: ...
    def normalize(self, x: Array, norm: Array, eps: float, out: Host, /) -> None: ...
    def gate(
        self, hidden: Array, weight: Matrix, norm: Norm | None, top_k: int, scoring: Scoring, /
    ) -> tuple[Host, Host, Host]: ...
    def experts(self, x: Array, pairs: Array, table: Table, out: Host, /) -> float: ...
    def attend(
        self,
        qkv: Array,
        batch: Batch,
        cache: Host,
        head_dim: int,
        latent_dim: int,
        window: int,
        scale: float,
        sinks: Array | None,
        selection: Selection | None,
        norms: HeadNorms | None,
        /,
    ) -> Host: ...
    def select(
        self,
        queries: Array,
        keys: Array,
        cache: Host,
        batch: Batch,
        group_tokens: int,
        count: int,
        visible: Host,
        /,
    ) -> None: ...
    def convolve(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        dilation: int,
        activation: Activation,
        state: Host,
        slots: SlotBatch,
        /,
    ) -> Host: ...
    def scan(self, x: Array, steps: Array, scan: Scan, state: Host, slots: SlotBatch, /) -> Host: ...
    def activate(self, x: Array, activation: Activation, times: Array | None, /) -> Host: ...
    def combine(self, parts: Sequence[Array], slots: Array, weights: Array, width: int, /) -> Host: ...

def split(
    x: Array, ids: Array, owners: Host, chosen: Host | None, workers: int, /
) -> tuple[list[tuple[Host, Host]], Host]: ...
def deal(
    x: Array, ids: Array, weights: Array, owners: Host, chosen: Host | None, workers: int, /
) -> list[tuple[Host, Host, Host, Host]]: ...
def builds() -> list[str]: ...
