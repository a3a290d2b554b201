"""A layer's experts, in two launches whatever their number, and a sort before them if the pairs are many."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from expertd_kernels.interface import Expert, ExpertShape, clamp_parts
from expertd_kernels.on_device import PairMask
from expertd_kernels.triton import device as gpu
from expertd_kernels.triton.expert_products import experts_down, experts_up
from expertd_kernels.triton.matrix import ENTRY, DeviceMatrix, matrix_type, product_dtype
from expertd_kernels.triton.pairs import MOST_UNSORTED, PairSource
from expertd_kernels.triton.splits import count_splits, new_counters, new_partials
from expertd_kernels.triton.strides import aligned_rows
from expertd_kernels.triton.sums import sum_experts
from expertd_kernels.triton.tiles import DECODE_ROWS, Decoding, ExpertTile, expert_tile, expert_tiles
from expertd_kernels.weights import PLAIN, Encoding, Host

_STEPS_PER_SPLIT = 8  # at the least


@dataclass(frozen=True)
class ProductGrid:
    """How one of the two products is cut into tiles. A kernel is compiled for it."""

    experts: int
    outputs: int
    rows: int
    columns: int  # of each matrix
    depth: int
    sums: int  # that a program keeps
    may_split: bool

    @property
    def across(self) -> int:
        return -(-self.outputs // self.columns)


class Table:
    """The address of each expert's weights. Moving an expert rewrites one entry."""

    reading_seconds = 0.0

    def __init__(
        self, shape: ExpertShape, encodings: Sequence[Encoding], device: torch.device, *, float8: bool
    ) -> None:
        self.shape, self._device = shape, device
        gate, up, down = encodings
        self._encodings = [gate if shape.gated else None, up, down]
        used = [encoding for encoding in self._encodings if encoding]
        widths = [shape.hidden_size] * (len(used) - 1) + [shape.intermediate_size]
        matrices = list(zip(used, widths, strict=True))
        self.float8_products = all(matrix_type(*matrix, float8=float8).float8 for matrix in matrices)
        *gates, self._up, self._down = (matrix_type(*one, float8=self.float8_products) for one in matrices)
        self._gate = gates[0] if gates else None
        self.dtype = product_dtype(used)  # what `x` is rounded to
        is_plain = all(encoding.format in PLAIN for encoding in used)
        decoding: Decoding = "none" if is_plain else "float8" if self.float8_products else "registers"
        self._tiles = expert_tiles(self.dtype, gpu.shared_memory(device), decoding)
        across = max(grid.across for grid in self._grids(self._tiles[0]))
        self._counters = new_counters(MOST_UNSORTED.value * across, device)
        self._held: dict[int, list[DeviceMatrix | None]] = {}
        self._entries = np.zeros((shape.experts + 1, 3, ENTRY.value), np.int64)
        self._uploaded = gpu.to_device(self._entries, device)  # graphs hold its address
        self._is_stale = False
        self._tally = torch.zeros(shape.experts + 1, 2, dtype=torch.int64, device=device)

    def put(self, index: int, expert: Expert) -> None:
        shape = self.shape
        sizes = [(shape.intermediate_size, shape.hidden_size)] * 2 + [
            (shape.output_size, shape.intermediate_size)
        ]
        expected = sizes if shape.gated else [None, *sizes[1:]]
        if not 0 <= index < shape.experts or [w and w.shape for w in expert] != expected:
            raise ValueError(f"expert {index} does not fit {shape}")
        for weight, encoding in zip(expert, self._encodings, strict=True):
            if weight and weight.encoding != encoding:
                raise ValueError(f"expert {index} has {weight.encoding} where its layer has {encoding}")
        held = self._held[index] = [DeviceMatrix.of(w, self._device) if w else None for w in expert]
        for entry, matrix in zip(self._entries[index + 1], held, strict=True):
            entry[:] = matrix.addresses() if matrix else 0
        self._is_stale = True

    def flush(self) -> None:
        if self._is_stale:
            self._uploaded.copy_(gpu.to_device(self._entries, self._device))
            self._is_stale = False

    def drop(self, index: int) -> None:
        del self._held[index]

    def tally(self) -> Host:
        return gpu.peek(self._tally)[1:]

    def warm_up(self) -> None:
        if gpu.INTERPRETED:
            return
        x = torch.zeros(1, self.shape.hidden_size, device=self._device)
        dropped = gpu.to_device(np.full((2, MOST_UNSORTED.value + 1), -1, np.int32), self._device)
        source = PairSource.listed(dropped, self.shape.experts)
        y = self._run(x, source, self._tiles[0])
        for tile in self._tiles:
            self._run(x.to(self.dtype), source, tile)
        for dtype in (torch.float32, self.dtype):
            sum_experts(None, x, y[:1].to(dtype), None, 1.0)

    def run_unchecked(self, x: Tensor, pairs: Tensor) -> Tensor:
        """Pairs on the device come from `split`. They need every expert, and the device counts them."""
        self._require(set(range(self.shape.experts)) if len(self._held) < self.shape.experts else set())
        return self._run_listed(x, pairs, keep_tally=True)

    def run(self, x: Tensor, pairs: Host) -> Tensor:
        self._check_pairs(pairs.shape)
        pairs = pairs.copy()  # it may lie in memory that another process can write
        if pairs.size and not 0 <= pairs[0].min() <= pairs[0].max() < len(x):
            raise ValueError(f"a row is outside [0, {len(x)})")
        self._require(set(pairs[1].tolist()) - {-1})
        return self._run_listed(x, gpu.to_device(pairs.astype(np.int32), self._device), keep_tally=False)

    def run_dense(self, x: Tensor) -> Tensor:
        self._require({0})
        tile = expert_tile(self._tiles, len(x), 1)
        return self._run(x, PairSource.dense(x), tile, busy_tiles=-(-len(x) // tile.rows))[:, 0]

    def run_owned(self, x: Tensor, ids: Tensor, mask: PairMask[Tensor]) -> Tensor:
        """Nothing here depends on which experts are held, so a graph of it outlasts their moves."""
        experts = self.shape.experts
        if ids.ndim != 2 or len(ids) != len(x) or mask.owned.shape != (experts,):
            raise ValueError(
                f"ids {tuple(ids.shape)} and their mask do not fit {len(x)} rows of {self.shape}"
            )
        tile = self._tiles[0] if len(x) <= DECODE_ROWS else expert_tile(self._tiles, ids.numel(), experts)
        busy_tiles = min(len(x), experts)  # one of several workers may get just one pair of each row
        y = self._run(x, PairSource.masked(ids, mask), tile, busy_tiles, keep_tally=True, in_parts=True)
        return y.view(*ids.shape, *y.shape[1:])

    def _run_listed(self, x: Tensor, pairs: Tensor, *, keep_tally: bool) -> Tensor:
        self._check_pairs(pairs.shape)
        count, experts = pairs.shape[1], self.shape.experts
        tile = expert_tile(self._tiles, count, max(len(self._held), 1))
        return self._run(
            x, PairSource.listed(pairs, experts), tile, min(count, experts), keep_tally=keep_tally
        )[:, 0]

    def _check_pairs(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2 or shape[0] != 2:
            raise ValueError(f"pairs {tuple(shape)} do not fit {self.shape}")

    def _require(self, experts: set[int]) -> None:
        if absent := experts - self._held.keys():
            raise ValueError(f"expert {min(absent)} is not in the table")

    def _grids(self, tile: ExpertTile) -> tuple[ProductGrid, ProductGrid]:
        shape, rest = self.shape, (tile.depth, tile.rows * tile.columns, tile == self._tiles[0])
        columns = tile.columns // 2 if shape.gated else tile.columns
        return (
            ProductGrid(shape.experts, shape.intermediate_size, tile.rows, columns, *rest),
            ProductGrid(shape.experts, shape.output_size, tile.rows, tile.columns, *rest),
        )

    def _splits(self, source: PairSource, grid: ProductGrid, width: int, busy_tiles: int) -> int:
        if not grid.may_split or source.total > MOST_UNSORTED.value:
            return 1
        return count_splits(busy_tiles * grid.across, width // (grid.depth * _STEPS_PER_SPLIT), self._device)

    def _run(
        self,
        x: Tensor,
        source: PairSource,
        tile: ExpertTile,
        busy_tiles: int = 1,
        *,
        keep_tally: bool = False,
        in_parts: bool = False,
    ) -> Tensor:
        """Gives `[P, parts, O]`. K is split as if only `busy_tiles` tiles of pairs had work."""
        shape, (up, down) = self.shape, self._grids(tile)
        if x.shape[1:] != (shape.hidden_size,):
            raise ValueError(f"rows {tuple(x.shape)} do not fit {shape}")
        self.flush()
        if source.needs_sort(shape.experts):
            source.sort(shape.experts)

        def launch(kernel: object, grid: ProductGrid, splits: int, first: Tensor, *arguments: object) -> None:
            tiles = source.most_tiles(shape.experts, tile.rows) * grid.across
            scratch = new_partials(tiles, splits, grid.sums, self._device), self._counters, splits
            where = *source, self._uploaded, *scratch, grid
            gpu.launch(kernel, (tiles * splits,), first, *arguments, *where, **tile.options)

        rounds_its_rows = tile == self._tiles[0] and x.dtype is torch.float32
        x = aligned_rows(x, x.dtype if rounds_its_rows else self.dtype)
        hidden = x.new_empty((source.total, shape.intermediate_size), dtype=self.dtype)
        clamp, numbers = clamp_parts(shape.clamp)
        formula = self._gate, self._up, shape.activation.value, clamp, *(*numbers, 0.0, 0.0)[:2]
        splits = self._splits(source, up, shape.hidden_size, busy_tiles)
        launch(experts_up, up, splits, x, x.stride(0), hidden, self._tally, int(keep_tally), *formula)

        splits = self._splits(source, down, shape.intermediate_size, busy_tiles)
        parts = splits if in_parts else 1
        out = x.new_empty((source.total, parts, shape.output_size), dtype=torch.float32)
        launch(experts_down, down, splits, hidden, out, parts, self._down)
        return out
