"""`expertd chat`, `status` and `bench`."""

import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from expertd.terminal.load import Run, Trace, prompts
from expertd_kernels.cpu import CpuKernels
from tests.support.agents import KEY
from tests.support.servers import EXPERTD, Command, free_port
from tests.support.waiting import wait_for


@pytest.fixture
def environment(agent):
    return {"EXPERTD_URL": agent.url, "EXPERTD_API_KEY": KEY, "ALL_PROXY": "socks5://127.0.0.1:9"}


@pytest.fixture
def expertd(environment):
    def run(*arguments, given=""):
        options = {"input": given, "env": os.environ | environment, "capture_output": True, "text": True}
        return subprocess.run([EXPERTD, *arguments], timeout=60, **options)

    return run


def test_one_question_has_its_answer_on_standard_output(expertd):
    assert expertd("chat", "say", "<turn>").stdout == expertd("chat", given="<turn>\n").stdout == "over\n"
    assert expertd("chat", b"caf\xe9", "-", given="<turn>").stdout == "over\n"
    assert expertd("chat", "<turn>", given="<stop>").stdout == "over\n"
    asked = expertd("chat", "<ask>", "--max-tokens=6")
    assert (asked.stdout, asked.stderr.strip(), asked.returncode) == ("One moment.\n", "Let me see.", 0)


def test_a_conversation_in_a_terminal_keeps_its_turns_and_outlasts_an_error(agent, environment):
    ours, theirs = pty.openpty()
    chat = subprocess.Popen(
        [EXPERTD, "chat"], stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | environment
    )

    def say(line):
        os.write(ours, line.encode())
        screen = b""
        while not screen.endswith(b"\n> ") and select.select([ours], [], [], 60)[0]:
            screen += os.read(ours, 1 << 16)
        return screen.decode()

    try:
        assert say("").startswith("tiny. ")
        long = "a" * 1500 + "<turn>\n"
        assert ["\nover" in say(long) for _ in range(2)] == [True, True]
        assert "error: prompt is too long: messages: the maximum context length" in say(long)
        say("/clear\n")
        assert "\nover" in say(long)
        os.write(ours, b"\x04")
        assert chat.wait(20) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)


def test_status_shows_each_worker(agent, expertd):
    shown = expertd("status")
    assert shown.returncode == 0 and shown.stdout.startswith("ready")
    arithmetic = f"{agent.sdk.cluster().precision}, {CpuKernels().build}"
    assert arithmetic.startswith("float32, ") and shown.stdout.splitlines()[1] == arithmetic
    assert f", {arithmetic}, 2 cpu workers over shm, " in agent.output
    assert [line.split()[:5] for line in shown.stdout.splitlines()[-2:]] == [
        [worker.id, "cpu", "shm", "ready", "8/8"] for worker in agent.sdk.cluster().workers
    ]
    assert json.loads(expertd("status", "--json").stdout)["routers"][0]["pid"] == agent.router().pid


def test_a_watch_goes_on_while_there_is_no_server():
    with Command("status", "--watch", "--json", f"--url=127.0.0.1:{free_port()}") as command:
        wait_for(lambda: command.output.count('"ready": false') >= 2)
        command.process.send_signal(signal.SIGINT)
        assert command.process.wait(20) == 0 and "Traceback" not in command.output


def test_bench_counts_what_the_server_generated(expertd):
    figures = json.loads(
        expertd("bench", "--concurrency=3", "--requests=5", "--max-tokens=40", "--json").stdout
    )
    assert (figures["requests"], figures["completion_tokens"]) == (5, 200)
    assert (
        0 < figures["first_token_ms"]["p50"] <= figures["first_token_ms"]["p99"] < 1000 * figures["seconds"]
    )
    assert "4 requests, 1 at a time" in expertd("bench", "--max-tokens=1", "--prompt-words=50").stdout


def test_the_decode_rate_counts_only_while_every_stream_decodes():
    run = Run([Trace(0, [1, 2, 3, 4, 5], 5, None), Trace(0, [2.5, 3.5, 4.5, 9], 9, None)])
    assert run.decode_rate(2) == 5 / 2.5
    assert run.decode_rate(3) is None
    assert Run([Trace(0, [1, 2, 3], 3, None), Trace(3, [8, 9], 9, None)]).decode_rate(1) == 1
    assert (run.first_token_waits, max(run.inter_token_latencies), run.seconds) == ([1, 2.5], 4.5, 9)
    assert [len(prompt.split()) for prompt in prompts(2, words=300)] == [301, 301]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["chat"], "nothing to ask"),
        (["chat", "hi", "--api-key=wrong"], "--api-key"),
        (["chat", "hi", "--temperature=9"], "--temperature"),
        (["status", "--url=http://127.0.0.1:port"], "not a URL"),
        (["status", "--wach"], "--watch"),
        (["bench", "--url=127.0.0.1:{free}"], "Is `expertd serve` running"),
        (["bench", "--prompt-words=5000"], "maximum context length"),
        (["serve"], "Missing argument"),
    ],
)
def test_a_mistake_gets_one_line(expertd, arguments, problem):
    run = expertd(*(argument.format(free=free_port()) for argument in arguments))
    (line,) = run.stderr.splitlines()
    assert run.returncode and line.startswith("error: ") and problem in line


def test_the_help_imports_nothing_heavy():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", EXPERTD, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "chat" in run.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "transformers", "grpc", "fastapi", "httpx", "pydantic"}
