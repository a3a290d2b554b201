"""Inkling-2's own quantisation of its stacked experts, which its config does not declare."""

from dataclasses import replace

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.layouts import as_powers, divided_by
from expertd.weights.regions import StoredMatrix
from expertd_kernels import Format


def find_inkling_experts(
    checkpoint: Checkpoint, name: str, count: int, rows: int, columns: int
) -> list[StoredMatrix]:
    """MXFP8, or NVFP4 whose global scale is `amax / denominator`."""
    is_nvfp4 = f"{name}_amax" in checkpoint
    group, format, dtype = (16, Format.NVFP4, "U8") if is_nvfp4 else (32, Format.FLOAT8, "F8_E4M3")
    if columns % group:
        raise ExpertdError(f"cannot serve {name} in {format}: {group} does not divide its {columns} columns")
    values = checkpoint.region(name, count, rows, format.row_items(columns), formats={dtype: format})
    stored = {"F8_E4M3": Format.FLOAT8} if is_nvfp4 else dict.fromkeys(("U8", "F8_E8M0"), Format.POWER)
    scales = checkpoint.region(f"{name}_scale", count, rows, columns // group, formats=stored)
    scales = replace(scales if is_nvfp4 else as_powers(scales), block=(1, group))
    experts = [StoredMatrix(values.item(n), scales=scales.item(n)) for n in range(count)]
    if not is_nvfp4:
        return experts
    largest = checkpoint.region(f"{name}_amax", count, formats={"F32": Format.FLOAT32})
    denominators = checkpoint.read_floats(checkpoint.whole(f"{name}_outer_scale_denominator")).ravel()
    if len(denominators) not in (1, count):
        raise ExpertdError(f"{name} must have one denominator, or one for each expert")
    return [
        expert._replace(global_scale=divided_by(largest.rows(n, 1), denominators[n % len(denominators)]))
        for n, expert in enumerate(experts)
    ]
