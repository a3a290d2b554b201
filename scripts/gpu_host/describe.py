"""Prints the card and the versions. It is a process of its own, so that the check holds no CUDA context."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version


def card() -> str:
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"gpu-check: torch {torch.__version__} finds no GPU, so nothing was checked")
    properties = torch.cuda.get_device_properties(0)
    query = "nvidia-smi --query-gpu=driver_version --format=csv,noheader --id=0 2>/dev/null || echo unknown"
    return f"{properties.name}, {properties.total_memory >> 30} GiB, driver {subprocess.getoutput(query)}"


if __name__ == "__main__":
    device = (
        "**A rehearsal without a GPU: no figure means anything.**"
        if "--rehearse" in sys.argv
        else f"{card()};"
    )
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers", "numpy"))
    print(f"{device} {len(os.sched_getaffinity(0))} cores; Python {platform.python_version()}, {versions}")
