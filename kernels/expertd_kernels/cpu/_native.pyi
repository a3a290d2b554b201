from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias

from expertd_kernels.interface import Array, Batch, Norm, Scoring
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
        limit: float,
        alpha: float,
        /,
    ) -> None: ...
    def put(self, expert: int, gate: Matrix | None, up: Matrix, down: Matrix) -> None: ...
    def drop(self, expert: int, /) -> None: ...

class Processor:
    def __init__(self, build: str, threads: int, cores: Sequence[int], /) -> None: ...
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
        window: int,
        scale: float,
        sinks: Array | None,
        /,
    ) -> Host: ...
    def combine(self, parts: Sequence[Array], slots: Array, weights: Array, width: int, /) -> Host: ...

def split(
    x: Array, ids: Array, owners: Host, chosen: Host | None, workers: int, /
) -> tuple[list[tuple[Host, Host]], Host]: ...
def builds() -> list[str]: ...
