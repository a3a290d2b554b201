"""Tries every MoE family of the installed transformers, and writes the table in docs/models.md.

With families as arguments, it only prints their rows.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from expertd.models.families import FAMILIES
from expertd.models.gguf.architectures import ARCHITECTURES
from expertd.models.hf.meta_model import MetaModel
from expertd.runtime.errors import ExpertdError
from tests.support import hf

DOC = Path(__file__).parent.parent / "docs/models.md"
MARKER, TOLERANCE = "<!-- table -->", 1e-4
REAL_WEIGHTS = {"granitemoe"}
# llama.cpp's converter writes these as its `deepseek2`.
IN_GGUF = {"kimi_k2", "kimi_k25", "glm4_moe_lite"}
IN_GGUF |= {architecture.model_type.removesuffix("_text") for architecture in ARCHITECTURES.values()}
_EXPERTS = re.compile(r"^@use_experts_implementation|^class \w+(Experts|MoE|Moe|SparseMLP)\(", re.MULTILINE)


def moe_families() -> list[str]:
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    found = {file.parent.name for file in files if _EXPERTS.search(file.read_text())}
    return sorted({*FAMILIES, *(name for name in CONFIG_MAPPING_NAMES if name.replace("-", "_") in found)})


def untried(family: str, folder: Path, why: str) -> tuple[str, str]:
    """For a family that does not shrink to a working tiny model. Its default config may still be refused."""
    print(f"{family}: {' '.join(why.split())}", file=sys.stderr)
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    try:
        MetaModel(folder)
    except ExpertdError as refusal:
        if reason := reason_of(refusal):
            return "refused", reason
    return "not checked", "the script cannot make a tiny model of it"


def reason_of(refusal: ExpertdError) -> str:
    """Empty if it tells of this config, and not of the family."""
    reason = str(refusal).partition(" model: ")[2].partition(";")[0]
    return "" if reason.startswith(("transformers cannot", "it is dense")) else reason


def verdict(family: str, folder: Path) -> tuple[str, str]:
    """How it is served, and the evidence."""
    if family in FAMILIES:
        return "native", ""
    try:
        hf.tiny_config(family).save_pretrained(folder)
        MetaModel(folder)
        model = hf.build(family)
        model.save_pretrained(folder)
        error = hf.logit_error(model, folder)
    except ExpertdError as refusal:
        return (
            ("refused", reason_of(refusal)) if reason_of(refusal) else untried(family, folder, str(refusal))
        )
    except Exception as failure:  # each family's validators have their own types
        return untried(family, folder, str(failure))
    return "through transformers" if error <= TOLERANCE else "differs", f"logits within {error:.0e}"


def formats(family: str, served: str) -> str:
    if served not in ("native", "through transformers"):
        return ""
    return "safetensors, quantised safetensors" + (", GGUF" if family in IN_GGUF else "")


def main() -> None:
    rows = ["| `model_type` | Served | Formats | Tiny model, or reason | Run with real weights |"]
    rows.append("|---|---|---|---|---|")
    for family in sys.argv[1:] or moe_families():
        with tempfile.TemporaryDirectory() as folder:
            served, note = verdict(family, Path(folder))
        real = "yes" if family in REAL_WEIGHTS else ""
        rows.append(f"| `{family}` | {served} | {formats(family, served)} | {note} | {real} |")
        print(rows[-1], flush=True)
    if not sys.argv[1:]:
        before, _, after = DOC.read_text().split(MARKER)
        DOC.write_text("\n".join([before + MARKER, *rows, MARKER + after]))


if __name__ == "__main__":
    main()
