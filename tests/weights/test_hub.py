"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.servers import Command, Server, alive
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

COMMIT, TOKEN = "a" * 40, "hf_of_this_test"


@pytest.fixture
def hub(tiny, tmp_path):
    """The weights of `some/model` never finish arriving. `some/gated` needs TOKEN, and has only `v2`."""
    whole = {path.name: path.read_bytes() for path in tiny.iterdir()} | {"pytorch_model.bin": b"unwanted"}

    def configured(**config):
        return whole | {"config.json": json.dumps(config).encode(), "own.py": b"raise SystemExit"}

    repositories = {
        "model": whole,
        "gated": whole,
        "dense": configured(model_type="llama"),
        "custom": configured(model_type="own", auto_map={"AutoConfig": "own.Config"}),
        "awq": configured(model_type="mixtral", quantization_config={"quant_method": "awq", "bits": 3}),
        "modelopt": configured(model_type="qwen3_next")
        | {"hf_quant_config.json": b'{"quantization": {"quant_algo": "NVFP4"}}'},
        "fp8": configured(model_type="qwen3_next", quantization_config={"quant_method": "fp8"}),
        "llamacpp": {"model-Q4.gguf": b"GGUF"},
        "llamacpp-with-config": {"model-Q4.gguf": b"GGUF", "config.json": whole["config.json"]},
        "pickled": {name: whole[name] for name in ("config.json", "tokenizer.json", "pytorch_model.bin")},
        "untokenized": {name: whole[name] for name in ("config.json", "model.safetensors")},
    }
    fetched, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            repository, revision = re.search(r"/some/([^/?]+)(?:/\w+/([^/?]+))?", self.path).groups()
            files, gated, error = repositories.get(repository), repository == "gated", None
            if files is None:
                status, body, error = 404, b"{}", "RepoNotFound"
            elif (revision or "main") not in ("v2" if gated else "main", COMMIT):
                status, body, error = 404, b"{}", "RevisionNotFound"
            elif gated and "/resolve/" in self.path and self.headers["Authorization"] != f"Bearer {TOKEN}":
                status, body, error = 401, b"{}", "GatedRepo"
            elif "/tree/" in self.path:
                entries = [
                    {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                    for n, c in files.items()
                ]
                status, body = 200, json.dumps(entries).encode()
            elif self.path.startswith("/api/"):
                model = {
                    "id": f"some/{repository}",
                    "sha": COMMIT,
                    "siblings": [{"rfilename": name} for name in files],
                }
                status, body = 200, json.dumps(model).encode()
            else:
                status, body = 200, files[name]
            self.send_response(status)
            headers = {
                "Content-Length": len(body),
                "ETag": hashlib.sha1(body).hexdigest(),
                "X-Repo-Commit": COMMIT,
            }
            for header in (headers | ({"X-Error-Code": error} if error else {})).items():
                self.send_header(*header)
            self.end_headers()
            return name, body

        def do_GET(self):
            name, body = self.do_HEAD()
            fetched.append(name)
            endless = name == "model.safetensors" and "/some/model/" in self.path
            over.wait() if endless else self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        settings = {
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DOWNLOAD_TIMEOUT": "100",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": "",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        yield settings | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}, fetched
        over.set()
        server.shutdown()


def test_ctrl_c_stops_a_download_of_only_the_needed_files(hub):
    environment, fetched = hub
    with Server("some/model", env=environment) as server:
        wait_for(lambda: "model.safetensors" in fetched)
        children = server.process.children()
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 0
        assert "Downloading some/model" in server.output and "Traceback" not in server.output
    assert not alive(children) and "pytorch_model.bin" not in fetched


def test_a_mistyped_id_is_explained(hub):
    with Server("some/modle", env=hub[0]) as server:
        assert "some/modle is neither a folder nor a model on the hub" in server.failure()


def located(environment, *models):
    """The folder or the error for each (model, revision). The hub's client reads its settings on import."""
    script = f"""
from expertd.runtime import errors
from expertd.config.groups import ModelConfig
from expertd.models.locate import locate
for model, revision, *options in {models}:
    try:
        more = dict(zip(["backend", "quantize"], options))
        print(locate(ModelConfig(model=model, revision=revision, **more)))
    except errors.ExpertdError as error:
        print(error)
"""
    run = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_what_cannot_be_served_gets_one_line_before_any_weights_are_downloaded(hub):
    expected = {
        ("some/dense", None): "it is dense",
        ("some/custom", None): "own code is never run",
        ("some/awq", None): "quantised by awq with 3-bit weights",
        ("some/modelopt", None): "quantised checkpoints do not run through transformers",
        ("some/fp8", None): "quantised checkpoints do not run through transformers",
        ("some/model", None, "transformers", "int8"): "--quantize is for",
        ("some/llamacpp", None): "is GGUF",
        ("some/llamacpp-with-config", None): "is GGUF",
        ("some/llamacpp/model-Q4.gguf", None): "is GGUF",
        ("some/pickled", None): "has no model.safetensors",
        ("some/untokenized", None): "has no tokenizer.json",
        ("some/gated", "v2"): "is gated",
        ("some/model", "v3"): "has no revision v3",
        (".", "v2"): "--revision is for a model on the hub",
    }
    for line, words in zip(located(hub[0], *expected), expected.values(), strict=True):
        assert words in line
    assert not [name for name in hub[1] if name.endswith((".safetensors", ".bin", ".gguf", ".py"))]


def test_a_token_and_a_revision_fetch_a_model_that_then_serves_offline(hub):
    environment, fetched = hub
    (folder,) = located(environment | {"HF_TOKEN": TOKEN}, ("some/gated", "v2"))
    assert folder.endswith(COMMIT) and "model.safetensors" in fetched
    fetched.clear()
    offline = environment | {"HF_HUB_OFFLINE": "1"}
    found, absent = located(offline, ("some/gated", "v2"), ("some/gated", None))
    assert found == folder and "unset HF_HUB_OFFLINE" in absent
    with Command("serve", "some/gated", "--revision=v2", "--dry-run", env=offline) as command:
        assert command.process.wait(60) == 0 and "It fits" in command.output
    assert not fetched
