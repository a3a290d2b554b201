"""The wheels that a GPU host lacks: packed where there is a network, and installed there without one."""

import re
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / ".gpu-bundle"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
MAX_BYTES = 64 << 20
# The host's own are used. All else travels, since generated stubs refuse an older grpcio or protobuf.
FROM_HOST = {"huggingface-hub", "numpy", "safetensors", "torch", "transformers"}
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 35))]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def _name(requirement_or_wheel: str) -> str:
    return re.split(r"[<>=]|-\d", requirement_or_wheel)[0].replace("_", "-").lower()


def pack() -> None:
    """Downloads wheels for CPython 3.12 on x86-64, at the versions of constraints.txt."""
    wanted = [one for one in [*PROJECT["project"]["dependencies"], "nanobind"] if _name(one) not in FROM_HOST]
    target = ["--only-binary=:all:", "--python-version=3.12", *(f"--platform={one}" for one in PLATFORMS)]
    shutil.rmtree(BUNDLE, ignore_errors=True)
    download = [*PIP, "download", f"--constraint={ROOT / 'constraints.txt'}", f"--dest={BUNDLE}"]
    subprocess.run([*download, *target, *wanted], check=True)
    for wheel in BUNDLE.iterdir():
        if _name(wheel.name) in FROM_HOST:
            wheel.unlink()


def travelling_files() -> list[Path]:
    """The checkout's files that git does not ignore, and the bundle."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return [path for path in [*(ROOT / name for name in names), *BUNDLE.iterdir()] if path.is_file()]


def check_size(files: list[Path]) -> str:
    sizes = {path: path.stat().st_size for path in files}
    total = f"{sum(sizes.values()) / 2**20:.1f} MiB of {MAX_BYTES >> 20} MiB"
    if sum(sizes.values()) > MAX_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
        named = ", ".join(f"{path.name} ({sizes[path] / 2**20:.1f} MiB)" for path in largest)
        sys.exit(f"the checkout and the bundle are too large: {total}. The largest files are {named}")
    return total


def is_installed() -> bool:
    return find_spec("expertd") is not None


def install(site: Path) -> None:
    """Fills a folder for PYTHONPATH with the wheels and with expertd, less its C++ kernels."""
    if not (wheels := sorted(BUNDLE.glob("*.whl"))):
        sys.exit(f"expertd is not installed, and {BUNDLE} has no wheels; `make gpu-bundle` packs them")
    offline = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--root-user-action=ignore"]
    subprocess.run([*PIP, "install", *offline, f"--target={site}", *wheels], check=True)
    for package in map(Path, PROJECT["tool"]["scikit-build"]["wheel"]["packages"]):
        shutil.copytree(ROOT / package, site / package.name)
    version = PROJECT["project"]["version"]
    metadata = site / f"expertd-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: expertd\nVersion: {version}\n")
