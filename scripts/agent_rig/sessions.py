"""Runs one agent's sessions against a server of its own, and judges them by what the server saw."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agent_rig import mcp_server, rigged_model
from agent_rig.clients import IMAGE_FILE, KEY, MODEL, TEXT_FILE, Agent
from agent_rig.recorder import Exchange, recording
from agent_rig.rigged_model import ANSWERS

CONTEXT, LEAST_CACHED, TURN_SECONDS = 65536, 0.8, 300
_PNG_IN_BASE64 = "iVBORw0KGgo"


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str = ""


class Turn(NamedTuple):
    exit_code: int
    output: str
    exchanges: list[Exchange]

    def ended_with(self, answer: str) -> bool:
        return self.exit_code == 0 and ANSWERS[answer] in self.output

    def sent(self, text: str) -> bool:
        return any(one.status == 200 and text in one.request for one in self.exchanges)


@dataclasses.dataclass
class Driver:
    agent: Agent
    programs: Path
    logs: Path
    url: str
    exchanges: list[Exchange]

    def turn(
        self, name: str, command: list[str], context: int = CONTEXT, extra: dict[str, str] | None = None
    ) -> Turn:
        """`context` is the size that the agent is told, and `extra` overrides its variables."""
        path = [self.programs, Path(shutil.which("node") or "/usr/bin/node").parent, "/usr/bin", "/bin"]
        variables = {"HOME": str(self.agent.home), "PATH": os.pathsep.join(map(str, path))}
        variables |= self.agent.configure(self.url, context) | (extra or {})
        log, start = self.logs / f"{name}.log", len(self.exchanges)
        with (
            _running(command, log, self.agent.work, variables) as process,
            contextlib.suppress(subprocess.TimeoutExpired),
        ):
            process.wait(TURN_SECONDS)
        exchanges = self.exchanges[start:]
        log.with_suffix(".json").write_text(json.dumps(list(map(dataclasses.asdict, exchanges)), indent=1))
        return Turn(process.returncode, log.read_text(), exchanges)


def run(kind: type[Agent], programs: Path, logs: Path, corpus: list[Path]) -> Iterator[Check]:
    """The agent works outside the repository, so that it finds only the files made here."""
    shutil.rmtree(logs, ignore_errors=True)
    (logs / "home").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as work:
        agent = kind(logs / "home", Path(work))
        (agent.work / TEXT_FILE).write_text(f"{rigged_model.FILE_WORD}\n")
        (agent.work / IMAGE_FILE).write_bytes(_png())
        calls = agent.calls()
        calls["word"] = (f"{agent.mcp_prefix}word", {})
        calls |= {f"page{n}": (f"{agent.mcp_prefix}page", {"number": n}) for n in range(rigged_model.PAGES)}
        rigged_model.save(logs / "model", calls, corpus, CONTEXT)
        with _server(logs) as port, recording(port) as (url, exchanges):
            yield from _checks(Driver(agent, programs, logs, url, exchanges))


def _checks(driver: Driver) -> Iterator[Check]:
    agent = driver.agent
    tour = driver.turn("tour", agent.command(rigged_model.TOUR))
    yield Check("file read", tour.sent(rigged_model.FILE_WORD))
    yield Check("image read", tour.sent(_PNG_IN_BASE64))
    yield Check("MCP tool", tour.sent(mcp_server.WORD))
    yield Check("all three in the prompt", tour.ended_with("toured"))

    second = driver.turn("second", agent.command(rigged_model.GREET))
    # Its whole prompt counts as shared, which can only lower the figure.
    first = next(filter(_has_tools, second.exchanges), Exchange("", "", ""))
    share = first.cached_tokens / max(first.prompt_tokens, 1)
    detail = f"{first.cached_tokens:,} of {first.prompt_tokens:,} tokens cached, {share:.1%}"
    yield Check("second session", second.ended_with("greeted") and share >= LEAST_CACHED, detail)

    if agent.deferral:
        search = driver.turn("search", agent.command(rigged_model.TOUR), extra=agent.deferral)
        yield Check("deferred MCP tool", search.sent('"tool_reference"') and search.ended_with("toured"))

    yield Check("full context", *_compacted([driver.turn("full", agent.command(rigged_model.FILL))]))

    # Told of more room than there is, the agent runs into the server's limit.
    turns = [driver.turn("overflow", agent.command(rigged_model.FILL), 4 * CONTEXT)]
    if agent.compact_command:
        turns.append(driver.turn("overflow-compact", agent.compact_command, 4 * CONTEXT))
    if not turns[0].ended_with("resumed"):
        turns.append(driver.turn("overflow-next", agent.command("Go on.", resume=True), 4 * CONTEXT))
    refused = [one for turn in turns for one in turn.exchanges if one.overflowed]
    compacted, detail = _compacted(turns)
    detail += f"; {len(refused)} refused; the turn exited with {turns[0].exit_code}"
    name = "overflow, then /compact" if agent.compact_command else "overflow"
    yield Check(name, compacted and bool(refused), detail)

    failed = [one for one in driver.exchanges if not 200 <= one.status < 400 and one not in refused]
    kinds = sorted({f"{one.status} for {one.method} {one.path} {one.reply[:200]}" for one in failed})
    yield Check("no unexpected status", not failed, "; ".join([f"{len(driver.exchanges)} requests", *kinds]))


def _compacted(turns: list[Turn]) -> tuple[bool, str]:
    """Whether the agent asked for a summary, and finished with it in a shorter prompt."""
    exchanges = [one for turn in turns for one in turn.exchanges]
    peak = max((one.prompt_tokens for one in exchanges), default=0)
    after = next((one.prompt_tokens for one in exchanges if rigged_model.SUMMARY in one.request), 0)
    outcome = f"compacted to {after:,}" if after else "not compacted"
    return turns[-1].ended_with("resumed") and 0 < after < peak, f"{peak:,} tokens, {outcome}"


def _has_tools(exchange: Exchange) -> bool:
    """Tells a session's own requests from one for its title."""
    return bool(json.loads(exchange.request or "{}").get("tools"))


@contextlib.contextmanager
def _server(logs: Path) -> Iterator[int]:
    command = [str(Path(sys.executable).parent / "expertd"), "serve", str(logs / "model"), "--port=0"]
    command += [f"--served-model-name={MODEL}", "--served-model-name=*", f"--max-model-len={CONTEXT}"]
    command += ["--workers=1", "--threads=1", "--kv-memory=256MiB"]
    log, deadline = logs / "server.log", time.monotonic() + 200
    with _running(command, log, logs, os.environ | {"EXPERTD_API_KEY": KEY}) as process:
        while not (ready := re.search(r"expertd is ready at \S+:(\d+)", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"agent-sessions: the server did not start; see {log}")
            time.sleep(0.2)
        yield int(ready[1])


@contextlib.contextmanager
def _running(
    command: list[str], log: Path, folder: Path, variables: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Ends the process and its group on the way out."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _png(side: int = 32) -> bytes:
    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    pixels = zlib.compress((b"\0" + b"\xff\0\0" * side) * side)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + pixels, b"IEND")))
