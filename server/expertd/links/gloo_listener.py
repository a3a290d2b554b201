"""Makes gloo listen on a socket of ours, since it has no setting for a port and always binds port 0.

While a device is made, torch's library calls our function in place of `bind`, as it would under LD_PRELOAD.
gloo then reads the port back from the socket, so neither its rendezvous nor its peer notices. A relay would
slow every message, and a rewritten address would upset gloo's choice of which end connects.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from expertd.runtime.errors import ExpertdError

_LIBRARY = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"  # gloo is linked into it
_BIND = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint32)
_UNSUPPORTED = "--link-ports does not work with this build of torch; use one from PyPI or pytorch.org"
_RTLD_DI_LINKMAP = 2
# The parts of ELF64 that lead from an imported function's name to its entry in the global offset table.
_SHT_RELA, _SHT_DYNSYM = 4, 11
_HEADER = np.dtype([("", "V40"), ("shoff", "<u8"), ("", "V12"), ("shnum", "<u2")])
_SECTION = np.dtype(
    [
        ("", "V4"),
        ("type", "<u4"),
        ("", "V16"),
        ("offset", "<u8"),
        ("size", "<u8"),
        ("link", "<u4"),
        ("", "V20"),
    ]
)
_SYMBOL = np.dtype([("name", "<u4"), ("", "V2"), ("shndx", "<u2"), ("", "V16")])
_RELOCATION = np.dtype([("offset", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_lock = threading.Lock()


@contextlib.contextmanager
def listening_on(listener: socket.socket) -> Iterator[None]:
    """The gloo device that is made in this block gets a duplicate of `listener` as its socket."""
    listener.setblocking(False)  # gloo accepts until there is no connection left
    adopted = False

    def adopt(descriptor: int, _address: int, _length: int) -> int:
        nonlocal adopted
        os.dup2(listener.fileno(), descriptor, inheritable=False)
        adopted = True
        return 0

    replacement = _BIND(adopt)
    with _lock:
        entry = _bind_entry()
        original = entry.value
        entry.value = ctypes.cast(replacement, ctypes.c_void_p).value
        try:
            yield
        finally:
            entry.value = original
    if not adopted:
        raise ExpertdError(_UNSUPPORTED)


@functools.cache
def _bind_entry() -> ctypes.c_void_p:
    """The pointer through which the library calls `bind`."""
    if not _LIBRARY.exists() or (offset := _import_offset(_LIBRARY, b"bind")) is None:
        raise ExpertdError(_UNSUPPORTED)
    libc, link_map = ctypes.CDLL(None), ctypes.POINTER(ctypes.c_size_t)()
    libc.dlopen.restype = ctypes.c_void_p
    handle = libc.dlopen(bytes(_LIBRARY), os.RTLD_LAZY | os.RTLD_NOLOAD)
    if not handle or libc.dlinfo(ctypes.c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        raise ExpertdError(_UNSUPPORTED)
    address = link_map[0] + offset  # a link map begins with the library's load address
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    if libc.mprotect(
        page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE
    ):  # a hardened build's is read-only
        raise ExpertdError(_UNSUPPORTED)
    return ctypes.c_void_p.from_address(address)


def _import_offset(library: Path, name: bytes) -> int | None:
    """Where the loader writes the address of that imported function, from the library's load address."""

    def read(section: np.void, dtype: np.dtype[np.generic]) -> np.ndarray:
        return np.fromfile(library, dtype, section["size"] // dtype.itemsize, offset=section["offset"])

    (header,) = np.fromfile(library, _HEADER, 1)
    sections = np.fromfile(library, _SECTION, header["shnum"], offset=header["shoff"])
    for table in sections[sections["type"] == _SHT_DYNSYM]:
        symbols, names = read(table, _SYMBOL), read(sections[table["link"]], np.dtype("u1")).tobytes()
        imported = np.flatnonzero(symbols["shndx"] == 0)
        wanted = [index for index in imported if names.startswith(name + b"\0", symbols["name"][index])]
        for section in sections[sections["type"] == _SHT_RELA]:
            relocations = read(section, _RELOCATION)
            if len(found := relocations["offset"][np.isin(relocations["symbol"], wanted)]):
                return int(found[0])
    return None
