"""Sizes in bytes, as people write them."""

import re

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power} | {_prefix + rest: 1024**_power for rest in ("", "i", "ib")}


def parse_size(text: str) -> int:
    """`20GB` counts in powers of 1000; `300MiB`, `300Mi` and `300M` in powers of 1024."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(f"{text!r} is not a size such as 300MiB or 20GB")
    return int(float(match[1]) * _UNITS[match[2]])


def format_size(size: int) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if size >= (step := _UNITS[unit.lower()]):
            return f"{size / step:.1f} {unit}"
    return f"{size} B"
