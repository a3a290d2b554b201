"""Tries every MoE family of the installed transformers, and writes the table in docs/models.md.

With families as arguments, it only prints their rows.
"""

import re
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from expertd.errors import ExpertdError
from expertd.models.borrowed.skeleton import Skeleton
from expertd.models.families import FAMILIES
from tests.support import borrowed

DOC, MARKER, TOLERANCE = ROOT / "docs/models.md", "<!-- table -->", 1e-4
REAL_WEIGHTS = {"granitemoe"}
_EXPERTS = re.compile(r"^@use_experts_implementation|^class \w+(Experts|MoE|Moe|SparseMLP)\(", re.MULTILINE)


def moe_families() -> list[str]:
    import transformers

    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    found = {file.parent.name for file in files if _EXPERTS.search(file.read_text())}
    return sorted(name for name in transformers.CONFIG_MAPPING.keys() if name.replace("-", "_") in found)


def verdict(family: str, folder: Path) -> tuple[str, str]:
    """How it is served, and the evidence."""
    if family in FAMILIES:
        return "native", ""
    try:
        borrowed.tiny_config(family).save_pretrained(folder)
        Skeleton(folder)
        model = borrowed.build(family)
        model.save_pretrained(folder)
        error = borrowed.logit_error(model, folder)
    except ExpertdError as refusal:
        reason = str(refusal).removeprefix(f"cannot serve this {family} model: ").partition(";")[0]
        if not reason.startswith(("transformers cannot build", "it is dense")):
            return "refused", reason
        return "not checked", f"no tiny model: {reason[:160]}"
    except Exception as failure:
        return (
            "not checked",
            f"its tiny model raises {type(failure).__name__}: {' '.join(str(failure).split())[:160]}",
        )
    return "through transformers" if error <= TOLERANCE else "differs", f"logits within {error:.0e}"


def main() -> None:
    rows = ["| `model_type` | Served | Tiny model, or reason | Run with real weights |", "|---|---|---|---|"]
    for family in sys.argv[1:] or moe_families():
        with tempfile.TemporaryDirectory() as folder:
            served, note = verdict(family, Path(folder))
        rows.append(f"| `{family}` | {served} | {note} | {'yes' * (family in REAL_WEIGHTS)} |")
        print(rows[-1], flush=True)
    if not sys.argv[1:]:
        before, _, after = DOC.read_text().split(MARKER)
        DOC.write_text("\n".join([before + MARKER, *rows, MARKER + after]))


if __name__ == "__main__":
    main()
