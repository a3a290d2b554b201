"""`expertd chat`: an interactive chat with a server."""

import contextlib
import re
import sys
from typing import Any

import expertd_client
from expertd.runtime.process import Terminated
from expertd_client import Client, Options

_HELP = "/clear starts again. Ctrl-C stops an answer, and Ctrl-D or /quit leaves."
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with which a model could drive the terminal


class Chat:
    def __init__(self, client: Client, system: str | None, options: Options) -> None:
        self._client, self._options = client, options
        self._system = [{"role": "system", "content": _text(system)}] if system else []
        self._turns: list[dict[str, Any]] = []

    def converse(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` its editing keys)
        models = self._client.models()
        if not models:
            raise expertd_client.ExpertdError("this server has single layers, and no language model")
        print(f"{models[0].id}. {_HELP}")
        while (line := _next_line()) not in ("/quit", "/exit"):
            if line == "/clear":
                self._turns = []
            elif re.fullmatch(r"/\w+", line):
                print(_HELP)
            elif line:
                try:
                    self.ask(line)
                except Terminated:
                    raise
                except KeyboardInterrupt:
                    pass
                except expertd_client.ExpertdError as error:
                    full = getattr(error, "code", None) == "context_length_exceeded"
                    print(f"error: {error}" + (". /clear starts again." if full else ""), file=sys.stderr)

    def ask(self, question: str) -> None:
        """Prints the answer to stdout and its reasoning to stderr, and adds the turn to the history."""
        asked = {"role": "user", "content": _text(question)}
        answer = ""
        reasoned = False
        with self._client.chat_stream([*self._system, *self._turns, asked], **self._options) as chunks:
            try:
                for chunk in chunks:
                    separator = "\n\n" if reasoned and chunk.text and not answer else ""
                    _print_reasoning(chunk.reasoning + separator)
                    reasoned |= bool(chunk.reasoning)
                    answer += chunk.text
                    print(_CONTROLS.sub("", chunk.text), end="", flush=True)
            finally:
                print()
                if answer:
                    self._turns += [asked, {"role": "assistant", "content": answer}]


def _next_line() -> str:
    try:
        return input("\n> ").strip()
    except EOFError:
        print()
        return "/quit"


def _text(typed: str) -> str:
    """Python keeps bytes that are not UTF-8 as surrogates, which JSON cannot carry."""
    return typed.encode(errors="surrogateescape").decode(errors="replace")


def _print_reasoning(text: str) -> None:
    if text := _CONTROLS.sub("", text):
        print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
