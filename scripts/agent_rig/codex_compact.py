"""Compacts Codex's last session through its app server, since `codex exec` has no /compact."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

_ID_LENGTH = 36


def main() -> None:
    last = max(Path.home().glob(".codex/sessions/**/*.jsonl"), key=lambda path: path.stat().st_mtime)
    thread = {"threadId": last.stem[-_ID_LENGTH:]}
    pipe = subprocess.PIPE
    with subprocess.Popen(["codex", "app-server"], stdin=pipe, stdout=pipe, text=True) as codex:

        def send(**message: Any) -> None:
            print(json.dumps(message), file=codex.stdin, flush=True)

        def await_message(key: str, value: object) -> None:
            for message in map(json.loads, codex.stdout or ()):
                if "error" in message:
                    break
                if message.get(key) == value:
                    return
            sys.exit(f"Codex sent no message whose {key} is {value}")

        send(id=1, method="initialize", params={"clientInfo": {"name": "rig", "version": "1"}})
        await_message("id", 1)
        send(method="initialized")
        send(id=2, method="thread/resume", params=thread)
        await_message("id", 2)
        send(id=3, method="thread/compact/start", params=thread)
        await_message("method", "turn/completed")
        codex.communicate()


if __name__ == "__main__":
    main()
