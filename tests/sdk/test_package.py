import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from expertd_client import AsyncClient, Client

SOURCE = Path(__file__).parents[2] / "client"


def test_importing_it_loads_nothing_heavy():
    code = "import sys, expertd_client; assert not {'torch', 'numpy', 'grpc', 'expertd'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_both_clients_take_the_same_calls():
    def calls(kind, *apart):
        found = inspect.getmembers(kind, inspect.isfunction)
        public = {name: call for name, call in found if not name.startswith("_") and name not in apart}
        return {name: inspect.signature(call).parameters for name, call in public.items()}

    assert calls(Client, "close", "attach") == calls(AsyncClient, "aclose")


@pytest.mark.slow
def test_it_installs_alone_without_a_compiler_and_chats(scripted, tmp_path):
    """Nothing is on the PATH, and pip may build no dependency."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    bare = {"PATH": "", "PYTHONPATH": "", "CC": "false", "CXX": "false", "EXPERTD_URL": scripted.url}

    def python(*arguments):
        command = [tmp_path / "venv/bin/python", *arguments]
        return subprocess.check_output(command, env=os.environ | bare, cwd=tmp_path, text=True)

    python("-m", "pip", "install", "--only-binary=:all:", SOURCE)
    installed = {package["name"] for package in json.loads(python("-m", "pip", "list", "--format=json"))}
    assert "expertd-client" in installed and not installed & {"torch", "numpy", "grpcio", "expertd"}
    chat = "from expertd_client import Client; print(Client().chat('<turn>', temperature=0).text)"
    assert python("-c", chat) == "over\n"
