"""The stage runner, the table and the bundle of `scripts/gpu_check.py`, on stages that are shell commands."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
sys.path.append(str(SCRIPTS))
from gpu_host import bundle, report  # noqa: E402
from gpu_host.runner import Outcome, Stage, run_stages  # noqa: E402
from gpu_host.stages import GROUPS, all_stages, choose  # noqa: E402

FIGURE = """echo '["decode", "{}", "{}"]' >> $GPU_CHECK_FIGURES"""
DAEMON = "setsid sh -c 'echo $$ > $HERE/pid; exec sleep 60' & until [ -s $HERE/pid ]; do sleep 0.01; done"


def stage(name, script, seconds=30, **more):
    return Stage(name, ["sh", "-c", script], seconds, **more)


@pytest.fixture
def run(tmp_path):
    def run(*stages, seconds=60, jobs=4):
        variables = os.environ | {"HERE": str(tmp_path)}
        results = run_stages(stages, time.monotonic() + seconds, jobs, tmp_path, variables)
        return {result.name: result for result in results}

    return run


def outcomes(results):
    return {name: result.outcome for name, result in results.items()}


def test_a_failure_and_a_hang_hide_no_other_stage(run):
    results = run(
        stage("hang", "exec sleep 60", 0.2),
        stage("failure", "echo first; echo it broke; exit 3"),
        stage("dependent", "true", needs=("failure",)),
        stage("sound", "true", timed=True),
    )
    assert outcomes(results) == {
        "hang": Outcome.TIMED_OUT,
        "failure": Outcome.FAILED,
        "dependent": Outcome.SKIPPED,
        "sound": Outcome.PASSED,
    }
    assert results["failure"].detail == "it broke" and results["dependent"].detail == "it needs failure"


def test_a_stage_leaves_no_process_even_in_another_session(run, tmp_path):
    assert outcomes(run(stage("parent", DAEMON))) == {"parent": Outcome.PASSED}
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.slow
def test_a_stage_that_ignores_signals_is_ended_with_its_processes(run, tmp_path):
    results = run(stage("deaf", f"trap '' INT TERM; {DAEMON}; sleep 60", 1))
    assert results["deaf"].outcome is Outcome.TIMED_OUT and results["deaf"].seconds < 20
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_the_overall_limit_cuts_one_stage_short_and_skips_the_rest(run):
    results = run(stage("long", "exec sleep 60"), stage("late", "true", timed=True), seconds=0.3)
    assert outcomes(results) == {"long": Outcome.TIMED_OUT, "late": Outcome.SKIPPED}
    assert results["long"].seconds < 10 and results["late"].detail == "no time was left"


def test_a_shared_stage_that_starts_late_leaves_the_timed_ones_their_time(run):
    results = run(
        stage("build", "sleep 0.5"),
        stage("late", "true", 0.4, needs=("build",)),
        stage("timed", "true", timed=True),
    )
    assert outcomes(results) == {"build": Outcome.PASSED, "late": Outcome.SKIPPED, "timed": Outcome.PASSED}


def test_stages_share_the_host_unless_they_are_timed(run, tmp_path):
    alone = "echo begin >> $HERE/order; sleep 0.1; echo end >> $HERE/order"
    meet = "touch $HERE/{}; until [ -e $HERE/{} ]; do sleep 0.01; done; echo met >> $HERE/order"
    run(
        stage("first", alone, timed=True),
        stage("a", meet.format("a", "b"), 5),
        stage("second", alone, timed=True),
        stage("b", meet.format("b", "a"), 5),
    )
    assert (tmp_path / "order").read_text().split() == ["met", "met", "begin", "end", "begin", "end"]


def test_the_table_joins_figures_and_drops_those_of_a_graph_that_fell_back(run):
    results = run(
        stage("ours", FIGURE.format("expertd", 150), timed=True),
        stage("peer", FIGURE.format("transformers", 20), timed=True),
        stage("eager", f"echo 'a|b falls back to eager'; {FIGURE.format('expertd', 7)}; echo ok", timed=True),
    )
    heading, _, ours, _, eager, figures = report.table(list(results.values()), "A card").splitlines()
    assert heading == "| A card | expertd | Graphs off | transformers | The card's limit |"
    assert ours.startswith("| `ours` | passed in ")
    assert "**FAILED**" in eager and r"a\|b falls back to eager" in eager
    assert figures == "| decode | 150 |  | 20 |  |"


def test_a_chosen_stage_brings_what_it_needs_and_old_names_work(tmp_path):
    def names(*asked):
        return [one.name for one in choose(all_stages(tmp_path, rehearsal=False), asked)]

    assert names("offload", "ffn") == ["build", "offload", "prepare-ffn", "ffn"]
    assert {"kernels", "link", "ffn", *GROUPS["model"]} <= set(names("tests", "link", "ffn", "model"))
    assert "self-check" in set(names("self-check")) - set(names())
    with pytest.raises(ValueError, match="there is no stage fnn"):
        names("fnn")


def test_every_stage_runs_files_that_exist_and_is_documented(tmp_path):
    documented = (bundle.ROOT / "docs/gpu-check.md").read_text()
    for one in all_stages(tmp_path, rehearsal=False):
        paths = [word for word in one.command if word.startswith(("tests/", "benchmarks/"))]
        assert all((bundle.ROOT / path).exists() for path in paths), one
        assert f"`{one.name.removeprefix('prepare-')}`" in documented


def test_a_bundle_that_is_too_large_is_refused(tmp_path):
    small, large = tmp_path / "small.whl", tmp_path / "large.whl"
    small.write_bytes(b"x")
    large.touch()
    os.truncate(large, bundle.MAX_BYTES)
    assert bundle.check_size([large]) == "64.0 MiB of 64 MiB"
    with pytest.raises(SystemExit, match=r"too large.* largest files are large.whl \(64.0 MiB\)"):
        bundle.check_size([small, large])


@pytest.mark.slow
def test_it_fails_without_a_gpu():
    done = subprocess.run([sys.executable, SCRIPTS / "gpu_check.py"], capture_output=True, text=True)
    assert done.returncode != 0 and "no GPU" in done.stderr
