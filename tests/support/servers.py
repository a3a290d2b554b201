"""Real `expertd` processes, on loopback."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import openai
import psutil

import expertd_client
from tests.support.waiting import wait_for

EXPERTD = str(Path(sys.executable).parent / "expertd")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def open_request(server, body):
    """A socket that has sent a text completion, and reads nothing."""
    content = json.dumps(body)
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    return connection


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


class Command:
    def __init__(self, *arguments, env=None, prefix=()):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = psutil.Popen(
            [*prefix, EXPERTD, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def failure(self):
        """The output of a command that must fail without a traceback."""
        assert self.process.wait(90) != 0, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(self.output[-4000:])
        if self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(20)
            except psutil.TimeoutExpired:
                self.process.kill()
                raise
        self._log.close()


class Server(Command):
    def __init__(self, model, *arguments, port=0, key=None, **options):
        keyed = [f"--api-key={key}"] if key else []
        super().__init__("serve", model, f"--port={port}", *keyed, *arguments, **options)
        self.model, self.key = str(model), key
        self._clients = []

    def __exit__(self, *failure):
        for client in self._clients:
            client.close()
        super().__exit__(*failure)

    def ready(self):
        def announced():
            assert self.process.poll() is None, self.output
            return re.search(r"expertd is ready at (\S+)", self.output)

        self.url = wait_for(announced, 200)[1]
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        if self.key:
            self.http.headers["Authorization"] = f"Bearer {self.key}"
        self.sdk = expertd_client.Client(self.url, api_key=self.key, timeout=120, retries=0)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "unused", max_retries=0, timeout=120
        )
        self._clients += self.http, self.sdk, self.openai
        return self

    @property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url, api_key=self.key or "unused", max_retries=0, timeout=120
        )

    @property
    def front(self):
        return next(process for process in self.process.children() if "api" in process.cmdline())

    def router(self):
        return self.sdk.cluster().routers[0]
