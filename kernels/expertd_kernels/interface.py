"""The signatures that every implementation of the kernels shares.

Shapes: T tokens, D hidden size, E experts, k experts a token, R rows sent to a worker, P (row, expert)
pairs, O an expert's output size, S sequences, V vocabulary.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import astuple, dataclass
from enum import StrEnum
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from typing_extensions import TypeVar

from expertd_kernels.compatibility import renamed_fields
from expertd_kernels.weights import Encoding, Format, Host, Weight

BLOCK_TOKENS = 16
_STRIP = 32  # the CPU kernels pad the values of a recurrent state to a multiple of it


class Array(Protocol):
    """All that a caller may do with an implementation's own array.

    The CPU kernels use NumPy's, since a call to torch would cost more than a small kernel. Others use torch.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> "Array": ...

    def __setitem__(self, index: Any, values: Any, /) -> None: ...

    def __add__(self, other: Any, /) -> "Array": ...

    def __sub__(self, other: Any, /) -> "Array": ...

    def __pow__(self, exponent: float, /) -> "Array": ...

    def sum(self, axis: int, /) -> "Array": ...

    def __mul__(self, other: Any, /) -> "Array": ...

    def reshape(self, shape: Sequence[int], /) -> "Array": ...

    def clip(self, low: float, high: float, /) -> "Array": ...


class Matrix:
    """A `Weight` as `Kernels.matrix` has bound it. A caller only hands it back to the same kernels."""


# An implementation is checked with its own array and matrix types. Its callers see only the defaults.
A = TypeVar("A", default=Array)
A_co = TypeVar("A_co", default=Array, covariant=True)
M = TypeVar("M", default=Matrix)


class Activation(StrEnum):
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    RELU = "relu"
    RELU2 = "relu2"
    IDENTITY = "identity"
    SIGMOID = "sigmoid"
    TANH = "tanh"


class Norm(NamedTuple, Generic[A_co]):
    """An RMS norm with a float32 `weight[D]`."""

    weight: A_co
    eps: float


class Scoring(NamedTuple, Generic[A_co]):
    """How a gate's logits become choices and weights."""

    sigmoid: bool = False  # or else a softmax over all experts
    normalize: bool = True  # so that the chosen weights sum to one, before `scale`
    scale: float = 1.0
    # Experts are chosen from the `top_groups` groups whose two best sum highest. Only with `sigmoid`.
    groups: int = 1
    top_groups: int = 1
    bias: A_co | None = None  # float32 [E], added to a sigmoid for the choice alone


SOFTMAX: Scoring[Any] = Scoring()


class Clamp(NamedTuple):
    """gpt-oss's gate: `g * sigmoid(alpha * g) * (u + 1)`, with g at most `limit` and u within it."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class SwigluClamp:
    """DeepSeek-V4's gate: `activation(g) * u`, with g at most `limit` and u within it."""

    limit: float


@dataclass(frozen=True)
class Softcap:
    """Inkling's gate: `cap(g, gate) * sigmoid(g) * cap(u, up)`, where `cap(x, c)` is `c * tanh(x / c)`."""

    gate: float
    up: float


AnyClamp: TypeAlias = Clamp | SwigluClamp | Softcap
CLAMPS: dict[str, type[AnyClamp]] = {"offset": Clamp, "swiglu": SwigluClamp, "softcap": Softcap}


def clamp_parts(clamp: AnyClamp | None) -> tuple[str, tuple[float, ...]]:
    """The name of its kind in `CLAMPS`, or "none", and its numbers."""
    if clamp is None:
        return "none", ()
    kind = next(name for name, kind in CLAMPS.items() if isinstance(clamp, kind))
    return kind, tuple(clamp) if isinstance(clamp, Clamp) else astuple(clamp)


@renamed_fields(width="hidden_size", inner="intermediate_size", out_width="output_size")
@dataclass(frozen=True)
class ExpertShape:
    """A layer's experts: `down(activation(gate x) * up x)` if gated, else `down(activation(up x))`."""

    experts: int
    hidden_size: int
    intermediate_size: int
    output_size: int
    gated: bool
    activation: Activation
    clamp: AnyClamp | None = None  # takes the place of a gated expert's `activation(g) * u`
    block: tuple[int, int] | None = None  # that of their `Scaling`, for a table that is given one format


class Expert(NamedTuple):
    gate: Weight | None
    up: Weight
    down: Weight


class ExpertTable(Protocol):
    """Where a layer's experts are. Only those that a call names have to be present."""

    shape: ExpertShape
    reading_seconds: float  # that its calls have spent on matrices in files

    def put(self, index: int, expert: Expert) -> None: ...

    def drop(self, index: int) -> None: ...

    def flush(self) -> None:
        """Tells the device what has been put and dropped. `experts` does so itself, and a graph cannot."""

    def warm_up(self) -> None:
        """Compiles whatever a later call could need."""

    def tally(self) -> Host:
        """`[E, 2]`: the calls and the pairs that each expert has had, of those that the host never saw."""


class Owners(NamedTuple):
    """Which worker gets each pair: its expert's in int32 `table[E]`, unless there is a `choose`.

    That maps `ids[T, k]`, on the host, to int32 workers `[T, k]`. What it gives for id -1 is not used.
    """

    table: Host
    choose: Callable[[Host], Host] | None = None

    def of(self, ids: Host) -> Host:
        return self.choose(ids) if self.choose else self.table[ids]


class Share(NamedTuple, Generic[A_co]):
    """One worker's part of a layer's call: `x[R, D]`, and int32 `pairs[2, P]`, each a row and its expert."""

    x: A_co
    pairs: Host

    @property
    def on_device(self) -> Literal[False]:
        return False


class WeightedShare(NamedTuple, Generic[A_co]):
    """A share, and what its worker needs to sum the outputs: each pair's int32 token and float32 weight."""

    x: A_co
    pairs: Host
    tokens: Host
    weights: Host


def every_row_pairs(rows: int) -> Host:
    """The pairs that give each row to expert 0."""
    pairs = np.zeros((2, rows), np.int32)
    pairs[0] = np.arange(rows)
    return pairs


class DeviceShare(NamedTuple, Generic[A_co]):
    """A share whose pairs the host has not seen, so any of the layer's experts may be needed.

    A GPU's `split` gives one when there is a single worker, which saves a wait for the device.
    """

    x: A_co
    pairs: A_co

    @property
    def on_device(self) -> Literal[True]:
        return True


AnyShare: TypeAlias = Share[A_co] | DeviceShare[A_co]


@dataclass(frozen=True)
class KVShape:
    """What a layer caches for each token, and how many tokens back it looks (None: all)."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    latent_dim: int = (
        0  # if not 0, there is one key a token, and so many of its last dimensions are its value
    )


class KVCache(NamedTuple, Generic[A_co]):
    shape: KVShape
    blocks: A_co


class HeadNorms(NamedTuple, Generic[A_co]):
    """The norms of the queries, keys and values in `attend`'s rows. Only those of one head may go to it."""

    queries: Norm[A_co] | None = None
    keys: Norm[A_co] | None = None
    values: Norm[A_co] | None = None

    def apply(self, kernels: "Kernels[Any, Any]", qkv: Any, shape: KVShape) -> None:
        """Normalises `qkv` in place, with a call for each norm."""
        size = shape.kv_heads * shape.head_dim
        parts = slice(-2 * size), slice(-2 * size, -size), slice(-size, None)
        for columns, norm in zip(parts, self, strict=True):
            if norm:
                qkv[:, columns] = kernels.normalize(qkv[:, columns], norm)


class Batch(NamedTuple, Generic[A_co]):
    """Where the rows of one step belong. Sequence s has rows `starts[s]:starts[s + 1]`, its last tokens."""

    starts: A_co  # int32 [S + 1]
    lengths: A_co  # int32 [S], the new tokens included
    blocks: A_co  # int32 [S, longest], each sequence's cache blocks, padded with any valid block
    cos: A_co  # float32 [T, rotated dimensions / 2]
    sin: A_co


class Selection(NamedTuple, Generic[A_co]):
    """The groups of tokens that each row may attend to. Group g starts at position `g * group_tokens`."""

    visible: A_co  # bool [T, the groups in the longest row of the batch's blocks]
    group_tokens: int  # divides BLOCK_TOKENS


class SlotBatch(NamedTuple, Generic[A_co]):
    """Where the rows of one step find their recurrent state, and where they leave it.

    No slot is both read and written, so a step can be repeated.
    """

    starts: A_co  # int32 [S + 1], as in `Batch`
    sources: A_co  # int32 [S], the state before each sequence's rows, or -1 at its start
    targets: A_co  # int32 [T], where the state after each row goes, or -1 for nowhere


class Convolution(NamedTuple, Generic[A_co]):
    """A causal convolution of each channel over the tokens. The last tap is for the token itself."""

    weight: A_co  # float32 [taps, channels]
    bias: A_co | None = None
    dilation: int = 1
    activation: Activation = Activation.SILU


class ScanShape(NamedTuple):
    """Each head keeps a state `S[key_dim, value_dim]`. Several heads may share their queries and keys."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    delta: bool  # Gated DeltaNet, or else Mamba 2
    tiled: bool = False  # whether head h has key head `h % key_heads`, and not the same as its neighbours

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def slot_size(self) -> int:
        return self.heads * self.key_dim * (self.value_dim + -self.value_dim % _STRIP)


class Scan(NamedTuple, Generic[A_co]):
    """The vectors are float32 `[heads]`."""

    shape: ScanShape
    rates: A_co  # negative
    step_bias: A_co
    skip: A_co | None = None


class Sampling(NamedTuple):
    """How to draw one token. Temperature applies first, then min_p, then top_k (0: off), then top_p."""

    temperature: float
    top_k: int
    top_p: float
    draw: float  # uniform in [0, 1)
    min_p: float = 0.0  # drops the tokens that are less than this fraction as likely as the best


class Scores(NamedTuple):
    """Log-probabilities on the host: of one token a row `[T]`, and of each row's best `[T, count]`."""

    chosen: Host
    top_tokens: Host
    top: Host


class Kernels(Protocol[A, M]):
    """Floating inputs may have any strides and any of the three formats. Sums are in float32."""

    device: str
    host_weights: bool  # whether it computes on weights where they lie in host memory

    def zeros(self, rows: int, width: int) -> A: ...

    def upload(self, values: Host) -> A: ...

    def download(self, values: A | Host) -> Host:
        """What is already on the host comes back as it is."""

    def concatenate(self, parts: Sequence[A]) -> A:
        """Along the rows. The parts may also be torch tensors on its device."""

    def matrix(self, weight: Weight, *below: Weight) -> M:
        """Several, which may differ in format, are one matrix for `linear`: the first has the top rows."""

    def embed(self, table: M, tokens: A, scale: float) -> A:
        """`scale * table[tokens]` in float32, `[T, D]`."""

    def linear(self, x: A, weight: M, norm: Norm[A] | None = None, scale: float = 1.0) -> A:
        """`scale * (norm(x) @ weight.T + bias)`."""

    def linear_heads(self, x: A, weight: M) -> A:
        """`x[T, heads, in]` by one matrix a head, stacked as `[heads * out, in]`, gives `[T, heads, out]`."""

    def normalize(self, x: A, norm: Norm[A]) -> A:
        """Each run of `len(norm.weight)` columns on its own."""

    def linear_add(self, hidden: A, x: A, weight: M, scale: float) -> None:
        """`hidden += scale * (x @ weight.T + bias)`."""

    def add(self, hidden: A, y: A, scale: float) -> None:
        """`hidden += scale * y`."""

    def activate(self, x: A, activation: Activation, times: A | None = None) -> A:
        """`activation(x) * times`, for `[T, N]`."""

    def state(self, count: int, size: int) -> A:
        """Room for `[count, size]` in float32, of which only what has been written may be read."""

    def convolve(self, x: A, convolution: Convolution[A], state: A, slots: SlotBatch[A]) -> A:
        """Of `x[T, channels]`. A slot holds a sequence's last `(taps - 1) * dilation` rows."""

    def scan(self, x: A, steps: A, scan: Scan[A], state: A, slots: SlotBatch[A]) -> A:
        """Runs each head's recurrence over `x[T, channels]`, and gives `[T, heads * value_dim]`.

        With `dt = softplus(step + step_bias)`, a token takes S to `S' = exp(rate * dt) * S`, then to
        `S = S' + outer(k, u)`, and gives `q @ S + skip * v`.

        In Mamba 2, x is (v, k, q), `steps` is `[T, heads]`, and `u = dt * v`. In Gated DeltaNet, x is
        (q, k, v), `steps` is (b, step), k has length 1 and q length `key_dim ** -0.5`, and
        `u = sigmoid(b) * (v - k @ S')`.
        """

    def select(
        self, queries: A, keys: A, cache: A, batch: Batch[A], group_tokens: int, count: int
    ) -> Selection[A]:
        """Lets each row see its own unfinished group of tokens, and the best `count` whole ones.

        Of `keys[T, size]`, those of the rows that end a group are stored, in a `state` with a row for each
        block. A group scores the sum over `queries[T, heads * size]` of `relu(query @ key)`. Ties go to the
        earliest.
        """

    def kv_cache(self, shape: KVShape, weights: Format, blocks: int) -> KVCache[A]:
        """A layer's cache, at the precision that suits weights of this format."""

    def attend(
        self,
        qkv: A,
        cache: KVCache[A],
        batch: Batch[A],
        scale: float,
        sinks: A | None = None,
        selection: Selection[A] | None = None,
        norms: HeadNorms[A] | None = None,
    ) -> A:
        """Rotates queries and keys, stores keys and values, and attends causally.

        `qkv[T, (heads + 2 * kv_heads) * head_dim]` gives `[T, heads * head_dim]`. Each of the float32
        `sinks[heads]` is one more score in its head's softmax, with no value. For a latent cache,
        `qkv[T, (heads + 1) * head_dim]` gives `[T, heads * latent_dim]`.

        `norms` come before the rotation, and may overwrite `qkv`. A latent cache takes none.

        Blocks that lie wholly behind a sequence's window are never read.
        """

    def gate(
        self, hidden: A, weight: M, norm: Norm[A] | None, top_k: int, scoring: Scoring[A] = SOFTMAX
    ) -> tuple[A, A, A]:
        """`x = norm(hidden)`, its best experts `ids[T, k]`, best first, and their `weights[T, k]`.

        Ties go to the lowest id. A row with a NaN score still gets distinct ids, and NaN weights.
        """

    def split(
        self, x: A, ids: A, owners: Owners, workers: int, on_host: Collection[int] = ()
    ) -> tuple[Sequence[AnyShare[A]], A]:
        """Each worker's share, and `slots[T, k]` for `combine`. Id -1 is dropped.

        The workers in `on_host` get rows that `download` need not wait for.
        """

    def deal(
        self, x: A, ids: A, weights: A, owners: Owners, workers: int, on_host: Collection[int] = ()
    ) -> Sequence[WeightedShare[A]]:
        """As `split`, for workers that weight and sum their own pairs. It waits for a device once."""

    def expert_table(self, shape: ExpertShape, format: Format | Sequence[Encoding]) -> ExpertTable:
        """Takes the format of all matrices, or how the gate, up and down ones are each encoded."""

    def experts(self, share: AnyShare[A], table: ExpertTable, out: Host | None = None) -> A:
        """Each pair's expert applied to its row, `[P, O]`, and also put in `out`. Expert -1 gives zeros."""

    def dense_expert(self, x: A, table: ExpertTable) -> A:
        """Expert 0 applied to every row, `[T, O]`."""

    def combine(self, parts: Sequence[A], slots: A, weights: A, width: int) -> A:
        """`y[t] = sum over j of weights[t, j] * concatenate(parts)[slots[t, j]]`, in order, skipping -1."""

    def sample(self, logits: A, rows: Sequence[Sampling]) -> list[int]:
        """One token for each row of `logits[T, V]`, or -1 where the row has no finite maximum."""

    def score(self, logits: A, tokens: Sequence[int], count: int) -> Scores:
        """The log-softmax at `tokens`, and at each row's `count` best, best first."""
