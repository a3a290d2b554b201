from collections.abc import Sequence
from enum import Enum
from typing import overload

from expertd_kernels.weights import Host

class Format(Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    float8_e4m3fn = 3
    mxfp4 = 4
    int8 = 5
    int4 = 6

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
    @overload
    def __init__(
        self, fd: int, offset: int, rows: int, cols: int, format: Format, bias: Host | None
    ) -> None: ...
    @overload
    def __init__(self, values: Host, cols: int, format: Format, bias: Host | None) -> None: ...
    def scale_by(self, scales: Host, block_rows: int, block_cols: int) -> None: ...

class Table:
    def __init__(
        self,
        experts: int,
        width: int,
        inner: int,
        out_width: int,
        gated: bool,
        activation: Activation,
        limit: float,
        alpha: float,
        format: Format,
        /,
    ) -> None: ...
    def put(self, expert: int, gate: Matrix | None, up: Matrix, down: Matrix) -> None: ...
    def drop(self, expert: int, /) -> None: ...

class Processor:
    def __init__(self, build: str, threads: int, cores: Sequence[int], /) -> None: ...
    def embed(self, table: Matrix, tokens: Host, scale: float, out: Host) -> None: ...
    def linear(
        self,
        x: Host,
        weight: Matrix,
        norm: Host | None,
        eps: float,
        scale: float,
        accumulate: bool,
        out: Host,
    ) -> None: ...
    def add(self, x: Host, scale: float, out: Host) -> None: ...
    def linear_heads(self, x: Host, weight: Matrix, out: Host) -> None: ...
    def normalize(self, x: Host, norm: Host, eps: float, out: Host) -> None: ...
    def gate(
        self,
        hidden: Host,
        weight: Matrix,
        norm: Host | None,
        eps: float,
        sigmoid: bool,
        normalize: bool,
        scale: float,
        groups: int,
        top_groups: int,
        bias: Host | None,
        x: Host,
        ids: Host,
        weights: Host,
    ) -> None: ...
    def experts(self, x: Host, pairs: Host, table: Table, out: Host) -> float: ...
    def attend(
        self,
        qkv: Host,
        cos: Host,
        sin: Host,
        starts: Host,
        lengths: Host,
        blocks: Host,
        cache: Host,
        head_dim: int,
        window: int,
        scale: float,
        sinks: Host | None,
        out: Host,
    ) -> None: ...
    def combine(self, parts: Sequence[Host], slots: Host, weights: Host, out: Host) -> None: ...

def split(
    x: Host, ids: Host, owners: Host, chosen: Host | None, workers: int, rows: Host, pairs: Host, slots: Host
) -> list[tuple[int, int]]: ...
def builds() -> list[str]: ...
