"""Checks and measures expertd on this host's GPUs. It needs no network, and expertd need not be installed.

It does need torch, triton, transformers, pytest, pytest-timeout and hypothesis.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STAGES = {
    "tests": [
        "-m",
        "pytest",
        "-q",
        "tests/kernels/test_against_reference.py",
        "tests/kernels/test_triton.py",
        "tests/worker/offload/test_device_mover.py",
    ],
    "link": ["benchmarks/gpu/link.py"],
    "ffn": ["benchmarks/gpu/ffn.py"],
    "model": ["benchmarks/gpu/model.py"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; all by default")
    parser.add_argument("--rehearse", action="store_true", help="try this script on the CPU, at toy sizes")
    options = parser.parse_args()
    if unknown := set(options.stages) - STAGES.keys():
        parser.error(f"there is no stage {unknown.pop()}")

    import torch

    if options.rehearse:
        print(
            "A rehearsal: the kernels are interpreted, gloo stands in for NCCL, and no figure means anything."
        )
    elif torch.cuda.is_available():
        names = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
        print(f"{names}; torch {torch.__version__}")
    else:
        sys.exit(f"gpu-check: torch {torch.__version__} finds no GPU, so nothing was checked")

    sources = [str(ROOT / folder) for folder in ("server", "kernels", ".")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")])),
        "EXPERTD_TEST_DEVICE": "cpu" if options.rehearse else "cuda:0",
        "TRITON_INTERPRET": str(int(options.rehearse)),
        "HF_HUB_OFFLINE": "1",
    }
    failed = []
    for name in options.stages or STAGES:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, *STAGES[name]], cwd=ROOT, env=environment).returncode:
            failed.append(name)
    sys.exit(f"gpu-check: failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
