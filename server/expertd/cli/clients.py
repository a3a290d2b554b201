"""The commands that use a running server."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from expertd.cli import options as o
from expertd.runtime import process
from expertd.runtime.errors import ExpertdError

if TYPE_CHECKING:
    from expertd_client import AsyncClient, Client

C = TypeVar("C", "Client", "AsyncClient")
_STATUS_SECONDS = 10.0


def chat(
    message: Annotated[
        list[str] | None, typer.Argument(help="Ask this once. A - stands for standard input.")
    ] = None,
    url: o.Url = None,
    api_key: o.ClientKey = None,
    system: o.System = None,
    temperature: o.Temperature = None,
    max_tokens: o.MaxTokens = None,
) -> None:
    """Chat with a running server."""

    def run() -> None:
        from expertd.terminal.chat import Chat
        from expertd_client import Client

        client = _connect(Client, url, api_key)
        conversation = Chat(client, system, {"temperature": temperature, "max_tokens": max_tokens})
        if not message and os.isatty(0):
            conversation.converse()
        elif question := " ".join(_piped() if word == "-" else word for word in message or ["-"]).strip():
            conversation.ask(question)
        else:
            raise ExpertdError("there is nothing to ask; give a message, or run this in a terminal")

    _run(run)


def status(
    url: o.Url = None, api_key: o.ClientKey = None, watch: o.Watch = False, as_json: o.Json = False
) -> None:
    """Show a server's routers and workers. Exit with 1 unless it is ready."""

    def run() -> None:
        from expertd.terminal import status
        from expertd_client import Client

        client = _connect(Client, url, api_key, timeout=_STATUS_SECONDS, retries=0)
        if not (status.watch if watch else status.show)(client, as_json=as_json):
            raise ExpertdError("the server is not ready")

    _run(run)


def bench(
    url: o.Url = None,
    api_key: o.ClientKey = None,
    concurrency: o.Concurrency = 1,
    requests: o.Requests = None,
    prompt_words: o.PromptWords = 0,
    max_tokens: o.MaxTokens = 64,
    model: Annotated[
        str | None, typer.Option(help="The model to ask for, if the server needs a name.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Measure a server's tokens/s, and its times to the first token and between tokens."""

    def run() -> None:
        import asyncio

        from expertd.terminal import bench, load
        from expertd_client import AsyncClient

        assert max_tokens
        client = _connect(AsyncClient, url, api_key, retries=0)
        prompts = load.prompts(requests or max(concurrency, 4), prompt_words)
        with _not_interrupted():
            figures = asyncio.run(bench.measure(client, prompts, concurrency, max_tokens, model))
        bench.report(figures, as_json=as_json)

    _run(run)


@contextlib.contextmanager
def _not_interrupted() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise ExpertdError("interrupted") from None


def _piped() -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", "replace").strip() if sys.stdin else ""


def _connect(kind: type[C], url: str | None, key: str | None, timeout: float = 600, retries: int = 2) -> C:
    try:
        return kind(url, api_key=key, timeout=timeout, retries=retries)
    except ValueError as error:
        raise ExpertdError(str(error)) from error
    except (ImportError, OSError) as error:
        raise ExpertdError(
            f"cannot use the proxy or the certificates that the environment names: {error}"
        ) from error


def _run(main: Callable[[], None]) -> None:
    def translated() -> None:
        import expertd_client

        try:
            main()
        except expertd_client.AuthenticationError as error:
            raise ExpertdError(
                "the API key is missing or wrong; give --api-key or EXPERTD_API_KEY"
            ) from error
        except expertd_client.TransportError as error:
            raise ExpertdError(
                f"{error}. Is `expertd serve` running there? --url names another server"
            ) from error
        except expertd_client.ExpertdError as error:
            raise ExpertdError(" ".join(str(error).split())) from error
        except BrokenPipeError:  # as under `head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    process.run(translated, o.LogLevel.WARNING)
