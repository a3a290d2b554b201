"""What the names of GGUF files say: their quant, the parts of a split set, and whether they are models."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from expertd.runtime.errors import ExpertdError

_PART = re.compile(r"(?<=-)\d{5}(?=-of-(\d{5})\.gguf$)", re.IGNORECASE)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|(?:MX|NV)FP4|B?FP?16|FP?32)(?:_[A-Z0-9]+)*(?![A-Z0-9])"
)
# Vision projectors, drafts for speculative decoding and macOS's `._` files have quants in their names too.
_COMPANION = re.compile(r"mmproj|(^|/)(mtp-|eagle3-|dflash-|\._)", re.IGNORECASE)
# The default is the first of these that there is: 4 bits, and failing that the nearest size above.
_PREFERRED = "Q4_K_M Q4_K_XL MXFP4 Q4_K Q4_0 IQ4 Q4 Q5_K_M Q5 Q6 Q8 BF16 F16 Q3 IQ3 Q2 IQ2".split()  # noqa: SIM905


def has_gguf_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """All the files of the split set that this one is part of, in order."""
    if not (part := _PART.search(name)):
        return [name]
    return [_PART.sub(f"{n + 1:05}", name) for n in range(int(part[1]) or 1)]


def parts_of(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]


def quant_of(name: str) -> str:
    """In capitals. It is in the file's name or else in its folder's, if anywhere."""
    quants: list[str] = _QUANT.findall(name.upper())
    return quants[-1] if quants else ""


def models_among(names: Iterable[str]) -> list[str]:
    """The first part of each model. An importance matrix has no quant, unlike a model named after one."""
    return sorted(
        {
            part_names(name)[0]
            for name in filter(has_gguf_suffix, names)
            if not _COMPANION.search(name) and (quant_of(name) or "imatrix" not in name.lower())
        }
    )


def choose(place: str, names: Iterable[str], wanted: str) -> str:
    """The first part of the model that `wanted` names, by its quant or its file. Without it, a default."""
    if not (models := models_among(names)):
        raise ExpertdError(f"{place} has no GGUF model")
    if wanted:
        matches = _matching(models, wanted)
    else:
        best = min(models, key=_rank)
        matches = [name for name in models if quant_of(name) == quant_of(best)]
    choices = ", ".join(dict.fromkeys(quant_of(name) or name for name in models))
    if not matches:
        raise ExpertdError(f"{place} has no {wanted}; it has {choices}")
    if len(matches) > 1:
        raise ExpertdError(f"{place} has several such models; give {place}:FILE, one of {', '.join(matches)}")
    if not wanted:
        others = f"; {place}:QUANT chooses among {choices}" if len(models) > 1 else ""
        print(f"Using {matches[0]}{others}", file=sys.stderr)
    return matches[0]


def _matching(models: list[str], wanted: str) -> list[str]:
    file, quant = part_names(wanted)[0].upper(), wanted.upper()
    return (
        [name for name in models if file == name.upper()]
        or [name for name in models if quant == quant_of(name) or file == Path(name).name.upper()]
        or [name for name in models if f"UD-{quant}" == quant_of(name)]
    )


def _rank(name: str) -> tuple[int, int]:
    quant = quant_of(name)
    ranks = (n for n, start in enumerate(_PREFERRED) if quant.removeprefix("UD-").startswith(start))
    return next(ranks, len(_PREFERRED)), len(quant)
