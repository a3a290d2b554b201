"""Checks and measures expertd on this host's GPU, and ends with a table. It needs no network.

Where expertd is not installed, it installs the wheels that `make gpu-bundle` packed, in a temporary folder.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_host import bundle, keeper, report
from gpu_host.bundle import ROOT
from gpu_host.runner import Outcome, Result, run_stages
from gpu_host.stages import CORES, all_stages, choose

CLEANUP_SECONDS = 2 * keeper.GRACE_SECONDS + 4
SHOWN_LINES = 12


def environment(folder: Path, site: Path | None, *, rehearsal: bool) -> dict[str, str]:
    """`expertd serve` hands all of these to its children, but for those named EXPERTD_*."""
    paths = [ROOT / "tests/support/standins" if rehearsal else None, site, ROOT, ROOT / "benchmarks"]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, [*paths, os.environ.get("PYTHONPATH")]))),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "EXPERTD_TEST_DEVICE": "cpu" if rehearsal else "cuda:0",
        "TRITON_INTERPRET": str(int(rehearsal)),
        "GPU_CHECK_MODELS": str(folder),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
    }


def show(result: Result, out: Path) -> None:
    print(f"{result.name}: {report.status(result)}", flush=True)
    if result.outcome in (Outcome.FAILED, Outcome.TIMED_OUT):
        print(*(f"    {line[:200]}" for line in result.log.splitlines()[-SHOWN_LINES:]), sep="\n", flush=True)
    with (out / "stages.log").open("a") as log:
        print(f"## {result.name}: {result.outcome}\n{result.log}", file=log)


def check(options: argparse.Namespace, folder: Path) -> list[Result]:
    deadline = time.monotonic() + (options.seconds or (3600 if options.rehearse else 480)) - CLEANUP_SECONDS
    site, out = None if bundle.is_installed() else folder / "site", options.out or folder
    try:
        stages = choose(all_stages(site, rehearsal=options.rehearse), options.stages)
    except ValueError as error:
        sys.exit(f"gpu-check: {error}")
    if site:
        bundle.install(site)
    variables = environment(folder, site, rehearsal=options.rehearse)
    describe = [sys.executable, "scripts/gpu_host/describe.py", *(["--rehearse"] if options.rehearse else [])]
    host = subprocess.run(describe, env=variables, stdout=subprocess.PIPE, text=True, timeout=120)
    if host.returncode:
        sys.exit(host.returncode)

    out.mkdir(parents=True, exist_ok=True)
    (out / "stages.log").write_text("")
    results = {}
    for result in run_stages(stages, deadline, options.jobs, folder, variables):
        results[result.name] = result
        show(result, out)
    table = report.table([results[stage.name] for stage in stages], host.stdout.strip())
    (out / "table.md").write_text(f"{table}\n")
    print(f"\n{table}", flush=True)
    return list(results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="those of docs/gpu-check.md; all by default")
    parser.add_argument("--rehearse", action="store_true", help="try this script on the CPU, at toy sizes")
    parser.add_argument(
        "--out", type=lambda name: Path(name).resolve(), help="a folder for the logs and table"
    )
    parser.add_argument("--seconds", type=float, help="the limit for the whole check; 480 on a GPU")
    parser.add_argument("--jobs", type=int, default=CORES, help="stages at a time")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check: terminated"))
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        results = check(options, Path(folder))
    if unpassed := [result.name for result in results if result.outcome is not Outcome.PASSED]:
        sys.exit(f"gpu-check: these did not pass: {', '.join(unpassed)}")


if __name__ == "__main__":
    main()
