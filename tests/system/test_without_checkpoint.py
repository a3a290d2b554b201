"""Workers in mount namespaces that hide the checkpoint."""

import contextlib
import shutil
import subprocess

import httpx
import pytest

from expertd.router.engine.sequence import EngineRequest
from expertd_client import Client
from expertd_kernels import Format
from tests.support import models
from tests.support.engines import Parts, generate
from tests.support.servers import Command, free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

PROMPT = models.random_tokens(0, 60)
EXACTLY = {
    "max_tokens": 12,
    "temperature": 0.9,
    "seed": 1,
    "logprobs": 0,
    "ignore_eos": True,
    "return_token_ids": True,
}


def hiding(*folders):
    """Each becomes an empty file system of 64 KiB."""
    mounts = "".join(f"mount -t tmpfs -o size=64k tmpfs {folder} && " for folder in folders)
    prefix = ["unshare", "-rm", "sh", "-c", mounts + 'exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("this host allows no mount namespace")
    return prefix


def test_a_worker_fetches_its_share_and_then_what_it_inherits(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    folder = models.save(models.build("granitemoe", **sizes), tmp_path / "model")
    address, port, small = f"127.0.0.1:{free_port()}", free_port(), tmp_path / "small"
    small.mkdir()
    parts = Parts(folder, quantize=Format.INT8)
    (alone,) = generate(parts.engine(), [EngineRequest(PROMPT, 12, temperature=0.9, seed=1, logprobs=0)])
    expected, share = [(one.token, one.score.logprob) for one in alone], 8 * parts.layers[0].experts[0].nbytes

    def start(*arguments, cache=tmp_path / "cache", prefix=()):
        environment = {"EXPERTD_CLUSTER_TOKEN": "secret", "XDG_CACHE_HOME": str(cache)}
        return stack.enter_context(Command(*arguments, env=environment, prefix=prefix))

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    def reported():
        return httpx.get(f"http://127.0.0.1:{port}/v1/cluster", trust_env=False).json()["workers"]

    def on_disk():
        return sum(path.stat().st_blocks * 512 for path in (tmp_path / "cache").rglob("*") if path.is_file())

    def answer():
        (choice,) = sdk.complete(PROMPT, **EXACTLY).choices
        return list(zip(choice.token_ids, (score.logprob for score in choice.logprobs), strict=True))

    with contextlib.ExitStack() as stack:
        worker, hidden = ("worker", f"--join={address}", "--threads=1"), hiding(folder)
        guests = [start(*worker, prefix=hidden) for _ in range(2)]
        start("api", f"--router={address}", f"--port={port}")
        options = "--workers=2", "--quantize=int8", "--threads=1", "--rebalance=0"
        start("router", folder, f"--listen={address}", *options)
        sdk = stack.enter_context(Client(f"http://127.0.0.1:{port}", timeout=120, retries=0))
        wait_for(is_ready, 200)
        wait_for(lambda: [one.state for one in sdk.cluster().workers] == ["ready"] * 2)
        assert answer() == expected
        assert 2 * share <= on_disk() <= 1.2 * 2 * share
        assert all("fetched 16 experts: " in guest.output for guest in guests)  # It was timed on all.

        guests[0].process.kill()
        assert answer() == expected
        wait_for(lambda: [one["fetch_cache_bytes"] > 1.5 * share for one in reported()] == [True])

        full = start(*worker, cache=small, prefix=hiding(folder, small))
        assert "No space left on device; XDG_CACHE_HOME moves" in full.failure()
        assert answer() == expected
