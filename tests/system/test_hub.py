"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.servers import Server, alive
from tests.support.waiting import wait_for

COMMIT = "a" * 40


@pytest.fixture
def hub(tiny, tmp_path):
    """It has the model `some/model`, whose weights never finish arriving."""
    files = {path.name: path.read_bytes() for path in tiny.iterdir()} | {"pytorch_model.bin": b"unwanted"}
    fetched, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            if "/some/model" not in self.path:
                status, body = 404, b"{}"
            elif "/tree/" in self.path:
                entries = [
                    {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                    for n, c in files.items()
                ]
                status, body = 200, json.dumps(entries).encode()
            elif self.path.startswith("/api/"):
                model = {
                    "id": "some/model",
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
            for header in (headers | ({"X-Error-Code": "RepoNotFound"} if status == 404 else {})).items():
                self.send_header(*header)
            self.end_headers()
            return name, body

        def do_GET(self):
            name, body = self.do_HEAD()
            fetched.append(name)
            over.wait() if name == "model.safetensors" else self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        settings = {
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DOWNLOAD_TIMEOUT": "100",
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
