"""Workers in mount namespaces that hide the checkpoint."""

import contextlib
import json
import shutil
import subprocess

import pytest

from tests.support import models
from tests.support.servers import EXPERTD, Command, Server, free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

EXACTLY = {"max_tokens": 12, "seed": 1, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}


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
    address, cache, small = f"127.0.0.1:{free_port()}", tmp_path / "cache", tmp_path / "small"
    small.mkdir()
    secret = {"EXPERTD_CLUSTER_TOKEN": "secret"}

    def start(name, cache, *hidden):
        environment = secret | {"XDG_CACHE_HOME": str(cache)}
        options = f"--join={address}", f"--name={name}", "--threads=1"
        return stack.enter_context(Command("worker", *options, env=environment, prefix=hiding(*hidden)))

    def workers():
        return {worker.id: worker for worker in sdk.cluster().workers if worker.state == "ready"}

    def on_disk():
        environment = {"XDG_CACHE_HOME": str(cache)}
        (copy,) = json.loads(subprocess.check_output([EXPERTD, "cache", "list", "--json"], env=environment))
        assert (copy["kind"], copy["source"], copy["state"]) == ("fetched", str(folder), "in use")
        return copy["size"]

    def answer():
        return sdk.complete(models.random_tokens(0, 60), **EXACTLY).choices

    with contextlib.ExitStack() as stack:
        options = "--workers=1", "--quantize=int8", f"--listen={address}", "--threads=1", "--rebalance=0"
        sdk = stack.enter_context(Server(folder, *options, env=secret)).ready().sdk
        expected, (reader,) = answer(), workers().values()
        expert_bytes = reader.resident_bytes // 16

        assert (
            "No space left on device; XDG_CACHE_HOME moves" in start("full", small, folder, small).failure()
        )
        guest = start("guest", cache, folder)
        wait_for(
            lambda: "guest" in (now := workers()) and sum(w.resident_experts for w in now.values()) == 16
        )
        share = workers()["guest"].experts
        assert share * expert_bytes <= on_disk() <= 1.2 * share * expert_bytes < 16 * expert_bytes
        assert answer() == expected and f"fetched {share} of {share} experts" in guest.output
