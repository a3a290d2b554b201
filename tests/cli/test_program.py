"""What the `expertd` program does before any command runs."""

import os
import subprocess
import tomllib
from pathlib import Path

from tests.support.servers import EXPERTD


def test_it_prints_its_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert subprocess.check_output([EXPERTD, "--version"], text=True) == f"expertd {project['version']}\n"


def test_a_missing_file_of_options_is_one_line(tmp_path):
    run = subprocess.run([EXPERTD, "worker", "--config=a.toml"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (2, "error: a.toml: No such file or directory\n")


def test_bash_completes_commands_options_and_choices():
    script = """
        eval "$(expertd --show-completion)"
        for line in "expertd ser" "expertd serve --config absent --quan" "expertd serve --quantize in"; do
            COMP_WORDS=($line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _expertd_completion expertd; echo "${COMPREPLY[@]}"
        done
    """
    environment = os.environ | {"PATH": f"{Path(EXPERTD).parent}:{os.environ['PATH']}"}
    completed = subprocess.check_output(["bash", "-c", script], env=environment, text=True)
    assert completed.splitlines() == ["serve", "--quantize", "int8 int4"]
