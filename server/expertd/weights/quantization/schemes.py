"""How a checkpoint's config says that each module is quantised, whichever tool wrote it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from expertd_kernels import Format

Block = tuple[int, int]  # the rows and columns that share a scale


def grid(block: Block, rows: int, columns: int) -> tuple[int, int]:
    """The shape of a matrix's scales."""
    return -(-rows // block[0]), -(-columns // block[1])


def column_multiple(format: Format) -> int:
    """The kernels need this to divide a matrix's columns."""
    return {Format.FLOAT8: 1, Format.NVFP4: 16}.get(format, 32)


class Scheme(NamedTuple):
    format: Format
    block: Block
    scales: Format | None = None  # None: the format of the model's plain tensors
    zeros: bool = False


class Modules(NamedTuple):
    """A set of modules, as a config lists them."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()

    @classmethod
    def named(cls, names: Iterable[str]) -> Self:
        """A name is any run of a module's dotted parts, such as `mlp.gate`, and may have `*` in it."""
        entries = {name.strip(".") for name in names}
        globs = "|".join(re.escape(name).replace(r"\*", ".*") for name in sorted(entries) if "*" in name)
        return cls(frozenset(entries), (re.compile(rf"(.*\.)?({globs})($|\.)"),) if globs else ())

    @classmethod
    def matching(cls, *patterns: str) -> Self:
        return cls(patterns=tuple(map(re.compile, patterns)))

    def has(self, module: str) -> bool:
        parts = module.split(".") if self.names else []
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return not self.names.isdisjoint(runs) or any(pattern.match(module) for pattern in self.patterns)


Rule = tuple[Modules, Scheme | None]  # None: they stay plain


@dataclass(frozen=True)
class Quantization:
    method: str  # the config's `quant_method`, or `gptq_v2`
    rules: tuple[Rule, ...]  # the first that has a module decides
    transposed_stacks: bool = False  # whether stacked experts are `[experts, in, out]`

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(scheme for _, scheme in self.rules if scheme))

    @property
    def name(self) -> str:
        """For people."""
        return " and ".join(dict.fromkeys(scheme.format for scheme in self.schemes))

    def scheme_of(self, module: str) -> Scheme | None:
        return next((scheme for modules, scheme in self.rules if modules.has(module)), None)
