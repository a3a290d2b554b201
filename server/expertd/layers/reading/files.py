"""Opens a torch, safetensors or NumPy file, detected by its content."""

import math
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from expertd.layers.reading import torch_files
from expertd.layers.reading.stored import BFLOAT16, StateDict
from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import Shard
from expertd_kernels import Host

_DTYPES: dict[str, Any] = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": BFLOAT16,
    "I64": "<i8",
    "I32": "<i4",
}


def read_file(path: Path) -> list[StateDict]:
    """Tensors are mapped where the format allows, so what is not used is not read."""
    try:
        with path.open("rb") as file:
            head = file.read(32)
        if head[8:9] == b"{" or head.startswith(b"version https://git-lfs"):
            return _read_safetensors(path)
        if head.startswith(b"PK"):
            return _read_zip(path)
        if torch_files.LEGACY_MAGIC.to_bytes(10, "little") in head:
            return torch_files.read_legacy(path)
    except OSError as error:
        raise ExpertdError(f"cannot read {path}: {error.strerror or error}") from error
    except ExpertdError:
        raise
    except Exception as error:  # a damaged pickle or archive can raise nearly anything
        raise ExpertdError(f"{path} is damaged or cut short: {str(error) or type(error).__name__}") from error
    if head.startswith(b"\x93NUMPY"):
        raise ExpertdError(f"{path} holds one NumPy array; save the named parameters with numpy.savez")
    raise ExpertdError(f"{path} is not a torch, safetensors or NumPy (.npz) file")


def _read_zip(path: Path) -> list[StateDict]:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if any(name.endswith("/constants.pkl") for name in names):
            raise ExpertdError(f"{path} is a TorchScript program; save the model's state_dict()")
        if pickled := next((name for name in names if name.endswith("/data.pkl")), None):
            _check_members(archive)
            return torch_files.read_zipped(path, archive, pickled)
        tensors = {}
        for name in (name for name in names if name.endswith(".npy")):
            with archive.open(name) as file:
                if (values := _read_array(file, archive.getinfo(name))) is not None:
                    tensors[name.removesuffix(".npy")] = values
    return [StateDict("", tensors)]


def _check_members(archive: zipfile.ZipFile) -> None:
    """Tensors are mapped, so nothing else would compare their checksums. torch can be told to write none."""
    if not any(member.CRC for member in archive.infolist()):
        for member in archive.infolist():
            del member.CRC
    elif damaged := archive.testzip():
        raise ValueError(f"{damaged} does not match its CRC or its header")


def _read_array(file: IO[bytes], member: zipfile.ZipInfo) -> Host | None:
    """None for a pickle, such as a config. NumPy allocates whatever a header says, so it is checked."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        return None
    if file.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
        raise ValueError(f"the shape of {member.filename} does not match its size")
    file.seek(0)
    values: Host = npy.read_array(file, allow_pickle=False)
    return values.view(BFLOAT16) if dtype == "V2" else values


def _read_safetensors(path: Path) -> list[StateDict]:
    entries, memory = Shard(path).entries(0), np.memmap(path, np.uint8, "r")
    tensors = {
        name: memory[entry.offset : entry.offset + entry.nbytes]
        .view(_DTYPES[entry.dtype])
        .reshape(entry.shape)
        for name, entry in entries.items()
        if entry.dtype in _DTYPES
    }
    return [StateDict("", tensors)]
