"""Downloads, from a stand-in for the hub on loopback."""

import contextlib
import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.support import ggufs
from tests.support.servers import Command, Server, alive, free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

COMMIT, TOKEN = "a" * 40, "hf_of_this_test"


@pytest.fixture(scope="module")
def quants(tmp_path_factory):
    """A repository of GGUF files. The default's header takes several ranges, and its tensors several more."""
    folder, (metadata, tensors) = tmp_path_factory.mktemp("quants"), ggufs.granite(width=32)
    (folder / "UD-Q2_K_XL").mkdir()
    ggufs.write(folder / "UD-Q2_K_XL/m-UD-Q2_K_XL.gguf", metadata, tensors, split_max_tensors=12)
    ggufs.write(folder / "m-Q8_0.gguf", metadata | {"general.architecture": "arctic"}, tensors)
    ternary = np.zeros((1, 54), np.uint8), gguf.GGMLQuantizationType.TQ1_0
    ggufs.write(folder / "m-TQ1_0.gguf", metadata, tensors | {"output.weight": ternary})
    metadata, tensors = ggufs.granite()
    ggufs.write(folder / "m-Q4_K_M.gguf", metadata | {"general.description": "long " * (1 << 19)}, tensors)
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}
    return files | {
        "mmproj-F16.gguf": b"GGUF",
        "imatrix.gguf": b"GGUF",
        "m-Q6_K-00001-of-00002.gguf": b"GGUF",
    }


@pytest.fixture
def hub(tiny, quants, tmp_path):
    """The weights of `some/model` never finish arriving. `some/gated` needs TOKEN, and has only `v2`.

    `some/mirrored` ignores ranges. The list has each name that was fetched, and a slice for each range.
    """
    whole = {path.name: path.read_bytes() for path in tiny.iterdir()} | {"pytorch_model.bin": b"unwanted"}

    def configured(**config):
        return whole | {"config.json": json.dumps(config).encode(), "own.py": b"raise SystemExit"}

    repositories = {
        "model": whole,
        "gated": whole,
        "dense": configured(model_type="llama"),
        "custom": configured(model_type="own", auto_map={"AutoConfig": "own.Config"}),
        "awq": configured(model_type="mixtral", quantization_config={"quant_method": "awq", "bits": 3}),
        "modelopt": configured(model_type="lfm2_moe")
        | {"hf_quant_config.json": b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'},
        "fp8": configured(model_type="lfm2_moe", quantization_config={"quant_method": "fp8", "fmt": "e5m2"}),
        "llamacpp": quants | {"config.json": whole["config.json"]},
        "mirrored": quants,
        "both": whole | quants,
        "pickled": {name: whole[name] for name in ("config.json", "tokenizer.json", "pytorch_model.bin")},
        "untokenized": {name: whole[name] for name in ("config.json", "model.safetensors")},
    }
    fetched, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.split("/", 5)[-1]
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
                if (span := self.headers["Range"]) and repository != "mirrored":
                    first, last = map(int, re.findall(r"\d+", span))
                    status, body, name = 206, body[first : last + 1], slice(first, last + 1)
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
            with contextlib.suppress(ConnectionError):  # a reader of headers hangs up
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


def downloaded(fetched, *suffixes):
    return sorted(name for name in fetched if isinstance(name, str) and name.endswith(suffixes))


def test_what_cannot_be_served_gets_one_line_before_any_weights_are_downloaded(hub):
    expected = {
        ("some/dense", None): "it is dense",
        ("some/custom", None): "own code is never run",
        ("some/awq", None): "quantised by awq with 3-bit weights",
        ("some/modelopt", None): "quantised by modelopt with the W4A8_AWQ algorithm",
        ("some/fp8", None): "quantised by fp8 with e5m2 values",
        ("some/model", None, "transformers", "int8"): "--quantize is for",
        ("some/llamacpp:Q3_K", None): "has no Q3_K; it has UD-Q2_K_XL, Q4_K_M, Q6_K, Q8_0, TQ1_0",
        ("some/llamacpp:Q6_K", None): "lacks m-Q6_K-00002-of-00002.gguf",
        ("some/llamacpp:TQ1_0", None): "has output.weight in TQ1_0",
        ("some/llamacpp/m-Q8_0.gguf", None): "architecture is arctic",
        ("some/llamacpp", None, "transformers"): "not for GGUF files",
        ("some/model:Q4_K_M", None): "has no GGUF model",
        ("some/pickled", None): "has no model.safetensors",
        ("some/untokenized", None): "has no tokenizer.json",
        ("some/gated", "v2"): "is gated",
        ("some/model", "v3"): "has no revision v3",
        (".", "v2"): "--revision is for a model on the hub",
    }
    for line, words in zip(located(hub[0], *expected), expected.values(), strict=True):
        assert words in line
    assert not downloaded(hub[1], ".safetensors", ".bin", ".gguf", ".py")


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


def test_a_quant_downloads_only_its_own_files_and_is_then_found_offline(hub, quants):
    environment, fetched = hub
    first, safetensors = located(environment, ("some/llamacpp:q2_k_xl", None), ("some/both", None))
    assert (
        first.endswith(f"{COMMIT}/UD-Q2_K_XL/m-UD-Q2_K_XL-00001-of-00002.gguf") and Path(first).is_symlink()
    )
    assert safetensors.endswith(COMMIT)
    assert downloaded(fetched, ".gguf") == sorted(name for name in quants if "Q2_K_XL" in name)
    assert [path.name for path in Path(first).parents[1].iterdir()] == ["UD-Q2_K_XL"]

    fetched.clear()
    asked = [(f"some/llamacpp{quant}", None) for quant in (":UD-Q2_K_XL", "", ":Q4_K_M")]
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        for cut_off, remedy in [
            ({"HF_HUB_OFFLINE": "1"}, "unset HF_HUB_OFFLINE"),
            ({"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}"}, "the hub cannot be reached"),
        ]:
            named, bare, absent = located(environment | cut_off, *asked)
            assert named == bare == first and remedy in absent
    assert not fetched


def test_a_dry_run_reads_only_the_header_of_the_default_quant(hub, quants, tmp_path):
    environment, fetched = hub
    for repository in ("llamacpp", "mirrored"):
        with Command("serve", f"some/{repository}", "--dry-run", env=environment) as command:
            assert command.process.wait(60) == 0, command.output
            assert "Using m-Q4_K_M.gguf" in command.output and "It fits whole" in command.output
    ranges = [one for one in fetched if isinstance(one, slice)]
    assert len(ranges) > 1 and ranges[-1].stop < len(quants["m-Q4_K_M.gguf"]) / 2
    assert not list(tmp_path.rglob("*.gguf"))


def test_a_worker_on_another_host_downloads_nothing(hub, tmp_path):
    environment, fetched = hub
    address, elsewhere = f"127.0.0.1:{free_port()}", tmp_path / "elsewhere"
    with Server("some/llamacpp:UD-Q2_K_XL", "--workers=0", f"--listen={address}", env=environment) as server:
        sdk = server.ready().sdk
        assert sdk.complete("ab", max_tokens=2).model == "some/llamacpp:UD-Q2_K_XL"
        # The router's files must stay, so the worker is shown a host that lacks their path.
        script = f"""
import pathlib, sys
from expertd.cli import main
del sys.argv[1]
exists = pathlib.Path.exists
pathlib.Path.exists = lambda path: exists(path) and not str(path).startswith({str(tmp_path / "models--")!r})
main()
"""
        fetched.clear()
        own_cache = environment | {"HF_HUB_CACHE": str(elsewhere)}
        launcher = sys.executable, "-c", script
        with Command("worker", f"--join={address}", env=own_cache, prefix=launcher) as worker:
            wait_for(lambda: [worker.state for worker in sdk.cluster().workers] == ["ready"] * 2)
            assert "its experts are fetched into" in worker.output and not fetched and not elsewhere.exists()


def test_a_worker_takes_its_own_hub_copy_and_downloads_one_only_for_a_released_router(hub):
    environment, fetched = hub
    folder = f"/another/host/models--some--llamacpp/snapshots/{COMMIT}/UD-Q2_K_XL"
    script = f"""
from expertd.worker import expert_source
from expertd_protos import model_pb2
model = model_pb2.Model(folder="{folder}/m-UD-Q2_K_XL-00001-of-00002.gguf", revision="{COMMIT}")
assert expert_source._find_checkpoint(model, None) is None
path = expert_source._download_checkpoint(model)
assert expert_source._find_checkpoint(model, None) == path
next(path.parent.glob("*00002-of*")).unlink()
assert expert_source._find_checkpoint(model, None) is None
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=True)
    assert len(downloaded(fetched, ".gguf")) == 2
