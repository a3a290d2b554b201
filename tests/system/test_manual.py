"""The README's commands and the docs' examples, as they are written. Only ports and MODEL are filled in."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from expertd.cli import app
from tests.support.layers import DATA
from tests.support.servers import Server, free_port

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
USUAL = "http://127.0.0.1:8000"
# An `expertd` command among these still has its options checked.
NOT_RUN = {
    "^make serve": "the server of this module",
    "^make test": "this",
    "^(source|export) ": "only sets the environment",
    "^(WORKERS=. )?docker |^kubectl ": "needs an engine or a cluster; tests/deploy checks the files",
    r"10\.0\.0\.": "other hosts; test_cluster.py has these commands on loopback",
    "nccl": "needs GPUs",
    "some/gated-model|swin_moe_small|some/repo-GGUF|granite-Q4_K_M": "the user's own model",
    "^lm_eval ": "the user's own task; test_clients.py has one",
    "^make gpu-|scripts/gpu_check.py": "needs a GPU or gigabytes; test_gpu_check.py runs its stages",
    r"python benchmarks/": "takes minutes",
    "^sudo ": "changes the host; tests/deploy checks the unit",
    "^make wheel|dist/expertd-|download.pytorch.org": "compiles or downloads for minutes",
    r"^pip install \./client": "tests/sdk does, in a venv of its own",
}


def examples(page):
    """Each command or program, in order, with its language."""
    for language, block, row in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```|^(\|[^\n]*)", page.read_text()):
        if language == "python":
            yield language, block
        elif language:
            yield from (("sh", line) for line in re.sub(r"\\\n\s*", "", block).splitlines() if line)
        elif page.name == "README.md":
            yield from (
                ("sh", command) for command in re.findall("`(.*?)`", row.split("|")[2]) if " " in command
            )


class MakeServe(Server):
    def __init__(self):
        through_make = [
            "sh",
            "-c",
            f"exec make -C {ROOT} -o .venv/serving serve",
            "sh",
        ]  # no new install under other tests
        super().__init__("", prefix=through_make, env={"EXPERTD_PORT": "0", "MAKEFLAGS": "", "ARGS": ""})


@pytest.fixture(scope="module")
def granite():
    with MakeServe() as server:
        yield server.ready()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_each_example_runs(page, granite, tiny, tmp_path, monkeypatch, request):
    shutil.copytree(DATA / "tutel-2rank", tmp_path / "run")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    url = granite.url
    for language, text in examples(page):
        if language == "sh" and re.search("|".join(NOT_RUN), text):
            continue
        text = text.replace(USUAL, url).replace(":7000", f":{free_port()}").replace("MODEL", str(tiny))
        if text.startswith("expertd serve") and "--dry-run" not in text:
            with Server(*shlex.split(text, comments=True)[2:]) as server:
                assert server.ready().sdk.layers()
            if page.name == "layers.md" and "vit.pt" in text:  # the examples that follow are for this one
                layers = Server("vit.pt")
                request.addfinalizer(lambda layers=layers: layers.__exit__(None))
                url = layers.ready().url
            continue
        command = ["python", "-c", text] if language == "python" else ["bash", "-c", text]
        options = {
            "env": os.environ | {"EXPERTD_URL": url},
            "input": "",
            "capture_output": True,
            "text": True,
        }
        run = subprocess.run(command, **options)
        assert run.returncode == 0 and '"error"' not in run.stdout, (text, run.stdout, run.stderr)


def test_every_option_that_the_manual_names_exists():
    commands = typer.main.get_command(app).commands
    options = {
        name: {
            flag
            for part in (command, *getattr(command, "commands", {}).values())
            for one in part.params
            for flag in one.opts
        }
        for name, command in commands.items()
    }
    written = [text for page in PAGES for language, text in examples(page) if language == "sh"]
    called = [found for text in written if (found := re.search(r"\bexpertd ([a-z]+)\b([^#]*)", text))]
    assert len(called) > 20
    for found in called:
        if not found.string.startswith(("kubectl", "sudo")):
            assert set(re.findall(r"--[\w-]+", found[2])) <= options[found[1]], found.string
    public = {
        flag for command in commands.values() for one in command.params if not one.hidden for flag in one.opts
    }
    manual = "".join(page.read_text() for page in PAGES)
    assert [flag for flag in public if flag.startswith("--") and flag not in manual] == []


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall("(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    links = [(page, re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())) for page in PAGES]
    for page, (path, anchor) in itertools.chain(*(itertools.product([page], own) for page, own in links)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)
