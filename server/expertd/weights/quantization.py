"""The quantised formats that checkpoints are published in."""

from pathlib import Path
from typing import NamedTuple

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import read_json
from expertd_kernels import Format


class Quantization(NamedTuple):
    format: Format
    block: tuple[int, int]  # the rows and columns that share a scale

    @property
    def name(self) -> str:
        """For people."""
        return self.format

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's scales."""
        return -(-rows // self.block[0]), -(-columns // self.block[1])


def quantization_of(folder: Path) -> Quantization | None:
    """Reads no weights, so that a checkpoint that cannot be served is refused before they download."""
    config = read_json(folder / "config.json")
    if not (given := config.get("quantization_config") or config.get("quantization")):  # the second is MLX's
        return None
    method, block = (
        (given.get("quant_method"), given.get("weight_block_size"))
        if isinstance(given, dict)
        else (given, None)
    )
    if method == "mxfp4" and config.get("model_type") == "gpt_oss":
        return Quantization(Format.MXFP4, (1, 32))
    match block:
        case [int(rows), int(columns)] if method == "fp8" and min(rows, columns) > 0 and columns % 16 == 0:
            return Quantization(Format.FLOAT8, (rows, columns))
    raise ExpertdError(
        f"cannot serve a checkpoint quantised by {method or 'an unnamed method'}; "
        "use the unquantised one, or one in block-scaled FP8 or gpt-oss's MXFP4"
    )
