"""A checkpoint's MTP head through real processes, against `--speculate off`."""

import psutil
import pytest

from tests.support import ggufs, models, mtp
from tests.support.servers import Command, Server, free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

PROMPT, LAYERS = models.random_tokens(0, 70), 9
OPTIONS = {"logprobs": 2, "ignore_eos": True, "return_token_ids": True, "return_experts": True}
ARGUMENTS = "--workers=2", "--threads=1", "--max-batch-tokens=32"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It is deep enough for a pass of the head to cost a small part of a step."""
    kinds = ["linear_attention", "full_attention", "linear_attention"] * (LAYERS // 3)
    built = mtp.build_predictable(num_hidden_layers=LAYERS, layer_types=kinds)
    return mtp.save(*built, tmp_path_factory.mktemp("mtp"))


def answers(server):
    """Sampled text hardly repeats, so prompt lookup has little to offer."""
    bodies = [{"temperature": 1.0, "seed": 1, "max_tokens": 150}, {"temperature": 0, "max_tokens": 60}]
    bodies.append({"temperature": 0.8, "seed": 2, "max_tokens": 40, "n": 3, "repetition_penalty": 1.2})
    replies = (server.http.post("/v1/completions", json={"prompt": PROMPT} | OPTIONS | one) for one in bodies)
    return [reply.raise_for_status().json()["choices"] for reply in replies]


def streamed(server, victim=None):
    answer = []
    for chunk in server.sdk.complete_stream(PROMPT, max_tokens=300, temperature=1.0, seed=3, **OPTIONS):
        if victim and not answer:
            victim.kill()
        answer += [(one.token_ids, one.logprobs) for one in chunk.choices]
    return answer


def expert_rows(server):
    rows = {}
    for one in server.http.get("/v1/experts").json()["experts"]:
        rows[one["layer"]] = rows.get(one["layer"], 0) + one["rows"]
    return rows


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "int4"])
def test_the_same_bits_as_without_and_through_a_lost_worker(folder, tmp_path, kind):
    model, arguments = folder, [*ARGUMENTS, "--quantize=int4"] if kind == "int4" else ARGUMENTS
    if kind == "gguf":
        ggufs.convert([(folder, model := tmp_path / "m.gguf", ["--outtype=bf16"])])
    with Server(model, *arguments, "--speculate=off") as server:
        expected = answers(server.ready()), streamed(server)
        assert expert_rows(server).keys() == set(range(LAYERS))
    with Server(model, *arguments) as server:
        assert answers(server.ready()) == expected[0]
        assert expert_rows(server)[LAYERS] > 50
        assert server.router().accepted_tokens > 50
        assert streamed(server, psutil.Process(server.sdk.cluster().workers[0].pid)) == expected[1]
        assert server.router().worker_failovers == 1


def test_a_dry_run_counts_it_and_an_incomplete_one_is_left_out(folder, tmp_path):
    def dry_run(model, *arguments):
        with Command("serve", model, "--dry-run", "--workers=2", *arguments) as command:
            assert command.process.wait(90) == 0
            return command.output

    counted, off = dry_run(folder), dry_run(folder, "--speculate=off")
    assert "The MTP head adds" in counted and "40 of 40" in counted
    assert "MTP" not in off and "36 of 36" in off
    mtp.edit_tensors(mtp.save(*mtp.build(), tmp_path), {"mtp.norm.weight": None})
    with Server(tmp_path, "--workers=0") as server:
        assert answers(server.ready())
        assert "The MTP head is left out" in server.output and "mtp.norm.weight" in server.output


def test_a_worker_fetches_it_in_int8_and_cannot_serve_a_router_without_it(folder, tmp_path):
    first, second = (f"127.0.0.1:{free_port()}" for _ in range(2))
    options = "--quantize=int4", "--threads=1"
    no_checkpoint = "import expertd.worker.expert_source as s; s._find_checkpoint = lambda *_: None"
    (tmp_path / "sitecustomize.py").write_text(no_checkpoint)
    with (
        Server(folder, "--workers=1", f"--listen={first}", *options) as server,
        Command("router", folder, f"--listen={second}", "--speculate=off", *options),
    ):
        server.ready()
        with Command("worker", f"--join={first}", "--threads=1", env={"PYTHONPATH": str(tmp_path)}) as worker:
            wait_for(lambda: [one.state for one in server.sdk.cluster().workers] == ["ready"] * 2, 60)
            assert "its experts are fetched into" in worker.output
            assert answers(server) and server.router().accepted_tokens
            assert server.router().worker_failovers == 0 and "cannot fetch" not in worker.output
        with Command("worker", f"--join={first}", f"--join={second}", "--threads=1") as worker:
            wait_for(lambda: "has the MTP head's experts; give --speculate off" in worker.output, 60)
