"""Rehearses `gpu_check.py` from the packed bundle, in a clean copy of the tree, with no network.

Usage: gpu_rehearsal.py ENVIRONMENT [arguments of gpu_check.py]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_host import bundle

ONLY_LOOPBACK = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    python = Path(sys.argv[1]).resolve() / "bin/python"
    with tempfile.TemporaryDirectory(prefix="gpu-rehearsal-") as name:
        tree = Path(name) / "expertd"
        for path in bundle.travelling_files():
            copy = tree / path.relative_to(bundle.ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        command = [*ONLY_LOOPBACK, python, tree / "scripts/gpu_check.py", "--rehearse", *sys.argv[2:]]
        bare = {"HOME": name, "PATH": f"{os.defpath}:/usr/sbin:/sbin"}  # no caches, and no tools of ours
        sys.exit(subprocess.run(command, env=bare).returncode)


if __name__ == "__main__":
    main()
