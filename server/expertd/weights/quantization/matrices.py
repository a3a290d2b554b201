"""Finds a quantised matrix's parts in a checkpoint. The tensors that are there decide its format."""

from dataclasses import replace

import numpy as np

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import FORMATS, Checkpoint
from expertd.weights.layouts import as_powers
from expertd.weights.quantization.schemes import Block, Quantization, column_multiple, grid
from expertd.weights.regions import Region, StoredMatrix
from expertd_kernels import WHOLE, Format

# A config may be silent on modules that were quantised before its tool saw them.
_USUAL_BLOCKS = [(WHOLE, WHOLE), (1, WHOLE), (128, 128)]
_POWERS = {"U8": Format.POWER, "F8_E8M0": Format.POWER}
_SCALES = {
    Format.FLOAT8: FORMATS | _POWERS,
    Format.NVFP4: {"F8_E4M3": Format.FLOAT8},
    Format.MXFP4: _POWERS,
}
_BITS = {Format.UINT4: 4, Format.UINT8: 8}


def packed_name(checkpoint: Checkpoint, name: str) -> str | None:
    """The tensor that takes the place of a plain one, in the layouts that rename it."""
    others = f"{name}_blocks", f"{name}_packed", f"{name.removesuffix('.weight')}.qweight"
    return next((other for other in others if other in checkpoint), None)


def plain_name(stored: str) -> str:
    """The inverse of `packed_name`. Any other name stays as it is."""
    if stored.endswith(".qweight"):
        return f"{stored.removesuffix('.qweight')}.weight"
    return stored.removesuffix("_blocks").removesuffix("_packed")


def stored_rows(checkpoint: Checkpoint, how: Quantization, name: str) -> tuple[int, ...]:
    """A quantised matrix's shape without its columns, which its header alone does not always tell."""
    packed = packed_name(checkpoint, name) or name
    shape = checkpoint.describe(packed).shape
    if len(shape) < (3 if packed.endswith("_blocks") else 2):
        raise ExpertdError(f"{packed} has shape {list(shape)}, which is that of no quantised matrix")
    if packed.endswith(".qweight"):
        return checkpoint.describe(f"{name.removesuffix('.weight')}.scales").shape[-1:] or (1,)
    if packed.endswith("_blocks"):
        return shape[:-2]
    return (*shape[:-2], shape[-1]) if how.transposed_stacks and len(shape) > 2 else shape[:-1]


class MatrixFinder:
    """`name` and `shape` are what the matrix, or the stack of them, would have if it were plain."""

    def __init__(self, checkpoint: Checkpoint, how: Quantization, name: str, shape: tuple[int, ...]) -> None:
        self._checkpoint, self._how, self._name = checkpoint, how, name
        self._module = name.removesuffix(".weight")
        self._stack, (self._rows, self._columns) = shape[:-2], shape[-2:]
        self._is_transposed = how.transposed_stacks and bool(self._stack)

    def find(self) -> StoredMatrix:
        for other in (f"{self._name}_g_idx", f"{self._module}.pre_quant_scale"):
            if other in self._checkpoint:
                raise ExpertdError(f"cannot serve {other}, which reorders or rescales its matrix's input")
        packed = packed_name(self._checkpoint, self._name)
        if packed and packed.endswith("_blocks"):
            return self._gpt_oss(packed)
        if packed and packed.endswith(".qweight"):
            return self._gptq_or_awq(packed)
        return self._row_major(packed or self._name)

    def _gpt_oss(self, name: str) -> StoredMatrix:
        values = self._values(name, Format.MXFP4, "U8", self._rows, self._columns // 32, 16)
        return StoredMatrix(values, None, self._scales(f"{self._name}_scales", Format.MXFP4))

    def _row_major(self, name: str) -> StoredMatrix:
        """The layouts of ModelOpt, compressed-tensors, transformers' FP8 and DeepSeek-V4."""
        usual = (
            f"{self._module}.scale" if f"{self._module}.scale" in self._checkpoint else f"{self._name}_scale"
        )
        scales_name = self._part("_scale", "_scale_inv") or usual
        rows, columns, entry = self._rows, self._columns, self._checkpoint.describe(name)
        if entry.dtype == "I32":
            format = Format.UINT8 if entry.shape[-1:] == (columns // 4,) else Format.UINT4
            columns = columns * _BITS[format] // 32
        elif entry.dtype == "U8" or (entry.dtype == "I8" and self._how.method == "fp8"):
            is_nvfp4 = self._checkpoint.describe(scales_name).dtype == "F8_E4M3"
            format = Format.NVFP4 if is_nvfp4 else Format.MXFP4
            columns //= 2
        elif entry.dtype in ("F8_E4M3", "I8"):
            format = Format.UINT8 if entry.dtype == "I8" else Format.FLOAT8
        else:
            raise ExpertdError(f"cannot serve {name}, which is stored as {entry.dtype}")
        stored = (columns, rows) if self._is_transposed else (rows, columns)
        values = self._values(name, format, entry.dtype, *stored)
        if self._is_transposed:
            values = _by_columns(values)
        if entry.dtype == "I8" and format is Format.UINT8:
            values = replace(values, layout="signed_8")
        scales = self._scales(scales_name, format, by_columns=self._is_transposed)
        zeros_name = f"{self._name}_zero_point"
        zeros = self._zeros(zeros_name, format, scales) if self._has_zeros(zeros_name, format) else None
        return StoredMatrix(
            values, None, scales, zeros, self._global_scale() if format is Format.NVFP4 else None
        )

    def _gptq_or_awq(self, name: str) -> StoredMatrix:
        rows, columns, method = self._rows, self._columns, self._how.method
        if self._stack or method not in ("awq", "gptq", "gptq_v2"):
            raise ExpertdError(f"cannot serve {name}: only single AWQ and GPTQ matrices are packed so")
        if method == "awq":
            format = Format.UINT4
            values = replace(self._values(name, format, "I32", columns, -(-rows // 8)), layout="awq")
        else:
            is_bytes = self._checkpoint.describe(name).shape[:1] == (columns // 4,)
            format = Format.UINT8 if is_bytes else Format.UINT4
            words = columns * _BITS[format] // 32
            values = replace(self._values(name, format, "I32", words, rows), layout="gptq")
        scales = self._scales(f"{self._module}.scales", format, by_columns=True)
        self._check_group_order(scales.block)
        if not self._has_zeros(zeros_name := f"{self._module}.qzeros", format):
            return StoredMatrix(values, None, scales)
        stored = self._tensor(zeros_name, "I32", scales.shape[1], -(-rows * _BITS[format] // 32))
        return StoredMatrix(
            values, None, scales, _one_each(stored, scales, f"{method}_zeros_{_BITS[format]}")
        )

    def _check_group_order(self, block: Block) -> None:
        """Act-order applies to a whole model, so one expert of each layer is enough to check."""
        name = f"{self._module}.g_idx"
        if name not in self._checkpoint or (".experts." in name and ".experts.0." not in name):
            return
        groups = self._checkpoint.read(self._tensor(name, "I32", self._columns)).view(np.int32)
        if (groups != np.arange(self._columns) // block[1]).any():
            raise ExpertdError(f"cannot serve act-order groups, which {name} has; use another quantisation")

    def _values(self, name: str, format: Format, dtype: str, *stored: int) -> Region:
        if self._columns % (multiple := column_multiple(format)):
            raise ExpertdError(
                f"cannot serve {name} in {format}: {multiple} does not divide its {self._columns} columns"
            )
        region = self._tensor(name, dtype, *self._stack, *stored)
        return replace(
            region, shape=(*self._stack, self._rows, format.row_items(self._columns)), format=format
        )

    def _scales(self, name: str, format: Format, *, by_columns: bool = False) -> Region:
        """Tools differ in the axes of length one that they keep."""
        entry = self._checkpoint.describe(name)
        region = self._checkpoint.region(name, *entry.shape, formats=_SCALES.get(format, FORMATS))
        if format is Format.FLOAT8 and region.format is Format.POWER:
            region = as_powers(region)
        blocks = [scheme.block for scheme in self._how.schemes if scheme.format is format]
        for block in blocks + (_USUAL_BLOCKS if format is Format.FLOAT8 else []):
            sides = grid(block, self._rows, self._columns)
            found = replace(region, shape=(*self._stack, *sides), block=block)
            if _squeezed(entry.shape) == _squeezed((*self._stack, *(sides[::-1] if by_columns else sides))):
                return _by_columns(found) if by_columns else found
            if block == (WHOLE, WHOLE) and not _squeezed(entry.shape):
                return replace(found, strides=(0, 1, 1))  # a whole stack shares it
        raise ExpertdError(
            f"{name} has shape {list(entry.shape)}, which fits no {format} scales that the config declares"
        )

    def _global_scale(self) -> Region:
        """ModelOpt's multiplies, and compressed-tensors' divides."""
        name = self._part("_scale_2", "_global_scale")
        if not name:
            raise ExpertdError(f"{self._name} is in NVFP4, but the checkpoint has no global scale for it")
        shape = self._checkpoint.describe(name).shape
        if _squeezed(shape) not in ((), self._stack):
            raise ExpertdError(f"{name} has shape {list(shape)}, but a matrix has one global scale")
        return replace(
            self._checkpoint.region(name, *shape, formats={"F32": Format.FLOAT32}),
            shape=(*self._stack, 1),
            strides=(0, 1) if self._stack and not _squeezed(shape) else (),
            layout="" if name.endswith("_2") else "reciprocal",
        )

    def _has_zeros(self, name: str, format: Format) -> bool:
        """A symmetric checkpoint may store them too, all alike."""
        declared = {scheme.zeros for scheme in self._how.schemes if scheme.format is format}
        return True in declared and (False not in declared or name in self._checkpoint)

    def _zeros(self, name: str, format: Format, scales: Region) -> Region:
        entry, bits = self._checkpoint.describe(name), _BITS[format]
        if entry.dtype == "I8" and _squeezed(entry.shape) == _squeezed(scales.shape):
            return _one_each(self._tensor(name, "I8", *entry.shape), scales, f"signed_{bits}")
        if self._stack:
            raise ExpertdError(f"cannot serve {name}, the packed zero points of stacked experts")
        stored = self._tensor(name, "I32", -(-scales.shape[0] * bits // 32), scales.shape[1])
        return _one_each(stored, scales, f"compressed_zeros_{bits}")

    def _part(self, *endings: str) -> str | None:
        """ModelOpt names a stack's parts as in `down_proj_weight_scale`."""
        names = (f"{self._name}{infix}{ending}" for ending in endings for infix in ("", "_weight"))
        return next((name for name in names if name in self._checkpoint), None)

    def _tensor(self, name: str, dtype: str, *shape: int) -> Region:
        """Its bytes, once its type and shape are checked."""
        same_size = Format.FLOAT32 if dtype == "I32" else Format.UINT8
        region = self._checkpoint.region(name, *shape, formats={dtype: same_size})
        return Region(region.file, region.offset, (region.nbytes,), Format.UINT8)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def _by_columns(region: Region) -> Region:
    """The same matrices, of a file that has each one transposed."""
    *stack, rows, columns = region.shape
    if 1 in (rows, columns):
        return region
    return replace(region, strides=(*(rows * columns for _ in stack), 1, rows))


def _one_each(stored: Region, scales: Region, layout: str) -> Region:
    """Zero points are unpacked to a byte for each scale."""
    return replace(stored, shape=scales.shape, block=scales.block, layout=layout)
