"""Writes the gRPC stubs beside their .proto files. With --check, fails if they are stale instead."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent / "protos"


def generate(folder: Path) -> None:
    tools = Path(sys.executable).parent
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}"]
    protoc += [f"--plugin={tools / f'protoc-gen-{name}'}" for name in ("mypy", "mypy_grpc")]
    sources = sorted(ROOT.glob("*/*.proto"))
    services = [source for source in sources if "\nservice " in source.read_text()]
    subprocess.run([*protoc, f"--python_out={folder}", f"--mypy_out=quiet:{folder}", *sources], check=True)
    subprocess.run(
        [*protoc, f"--grpc_python_out={folder}", f"--mypy_grpc_out=quiet:{folder}", *services], check=True
    )


def stubs(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*_pb2*")}


def check() -> None:
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        stale = {str(path) for path, _ in stubs(Path(folder)).items() ^ stubs(ROOT).items()}
    if stale:
        sys.exit(f"stale stubs, run `make protos`: {', '.join(sorted(stale))}")


if __name__ == "__main__":
    check() if sys.argv[1:] == ["--check"] else generate(ROOT)
