"""The stages of a check, the most valuable first."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpu_host.runner import Stage

CORES = len(os.sched_getaffinity(0))
_PYTEST = "-m", "pytest", "-q", "-rfE", "-pno:cacheprovider", "--continue-on-collection-errors"
# The stages that share the host end by then, and leave the rest of the time to those that are timed.
_SHARED_SECONDS = 200
_REHEARSAL_SECONDS = 900
_WITHOUT_GPU = ["cpu", "formats", "integers", "tolerances"]  # among the kernels' tests
_ONLY_IF_NAMED = {"self-check"}  # it compiles every tile for every family
GROUPS = {
    "tests": ["kernels", "graphs", "offload-tests"],
    "model": ["qwen3", "qwen3-transformers", "qwen3.5", "qwen3.5-transformers"],
}


def _script(name: str, *arguments: str) -> list[str]:
    return [sys.executable, f"benchmarks/gpu/{name}.py", *arguments]


def _build(site: Path) -> list[str]:
    build = site.parent / "build"
    paths = f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={site / 'nanobind/cmake'}"
    steps = [
        ["cmake", "-S.", f"-B{build}", "-DCMAKE_BUILD_TYPE=Release", *paths],
        ["cmake", "--build", str(build), "--parallel", str(CORES)],
        ["cmake", "--install", str(build), "--prefix", str(site)],
        ["echo", "built the C++ kernels"],
    ]
    return ["sh", "-c", " && ".join(map(shlex.join, steps))]


def all_stages(site: Path | None, *, rehearsal: bool) -> list[Stage]:
    """`site` is where expertd was installed without its C++ kernels, if it was."""

    def pytest(workers: int, paths: Sequence[str], rehearsed: str) -> list[str]:
        some = ["-k", rehearsed] if rehearsal else [f"-n{min(workers, CORES)}", "--dist=worksteal"]
        return [sys.executable, *_PYTEST, *some, *paths]

    def shared(name: str, command: Sequence[str], *needs: str) -> Stage:
        return Stage(name, command, _SHARED_SECONDS, needs=needs)

    def timed(name: str, seconds: float, command: Sequence[str], *needs: str) -> Stage:
        return Stage(name, command, seconds, timed=True, needs=needs)

    built = ["build"] if site else []
    kernel_tests = ["tests/kernels", *(f"--ignore=tests/kernels/test_{name}.py" for name in _WITHOUT_GPU)]
    stages = [
        *([shared("build", _build(site))] if site else []),
        shared("kernels", pytest(12, kernel_tests, "real_sizes or test_gate or even_draws")),
        shared("graphs", pytest(6, ["tests/router/graphs/test_replay.py"], "stale and address")),
        shared("serve", _script("answers", "serve")),
        shared("failover", _script("answers", "failover")),
        shared("link", _script("link")),
        shared("offload", _script("answers", "offload"), *built),
        shared("offload-tests", pytest(2, ["tests/worker/offload/test_device_mover.py"], "test"), *built),
        shared(
            "self-check",
            pytest(12, ["tests/router/test_self_check.py"], "right and granitemoe and not hybrid"),
        ),
        shared("prepare-qwen3", _script("model", "qwen3", "--shallow")),
        shared("prepare-ffn", _script("ffn")),
        shared("prepare-qwen3.5", _script("model", "qwen3.5", "--shallow")),
        shared("prepare-http", _script("served", "--shallow")),
        shared("write", _script("served", "--write")),
        timed("qwen3", 100, _script("model", "qwen3")),
        timed("ffn", 60, _script("ffn")),
        timed("qwen3-transformers", 60, _script("peer", "qwen3")),
        timed("qwen3.5", 100, _script("model", "qwen3.5")),
        timed("http", 100, _script("served"), "write", *(built if rehearsal else [])),
        timed("http-offloaded", 100, _script("served", "--offloaded"), "write", *built),
        timed("qwen3.5-transformers", 60, _script("peer", "qwen3.5")),
    ]
    if not rehearsal:
        return stages
    # The interpreter compiles nothing, so there is nothing to prepare.
    return [replace(one, seconds=_REHEARSAL_SECONDS) for one in stages if not one.name.startswith("prepare-")]


def choose(stages: Sequence[Stage], names: Sequence[str]) -> list[Stage]:
    """Those named, with the stages that they need and those that prepare for them."""
    wanted = {member for name in names for member in GROUPS.get(name, [name])}
    wanted = wanted or {stage.name for stage in stages} - _ONLY_IF_NAMED
    if unknown := wanted - {stage.name for stage in stages}:
        known = ", ".join([*(stage.name for stage in stages), *GROUPS])
        raise ValueError(f"there is no stage {min(unknown)}; the names are {known}")
    wanted |= {need for stage in stages if stage.name in wanted for need in stage.needs}
    return [one for one in stages if wanted & {one.name, one.name.removeprefix("prepare-")}]
