"""The commands that use a running server."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from expertd.config.commands import BenchConfig, ChatConfig, StatusConfig
from expertd.config.groups import ClientConfig
from expertd.runtime.errors import ExpertdError

if TYPE_CHECKING:
    from expertd_client import AsyncClient, Client

C = TypeVar("C", "Client", "AsyncClient")
_STATUS_SECONDS = 10.0


def chat(config: ChatConfig) -> None:
    """Chat with a running server."""
    from expertd.terminal.chat import Chat
    from expertd_client import Client

    with _connected(Client, config) as client:
        conversation = Chat(
            client, config.system, {"temperature": config.temperature, "max_tokens": config.max_tokens}
        )
        if not config.message and os.isatty(0):
            conversation.converse()
        elif question := " ".join(
            _piped() if word == "-" else word for word in config.message or "-"
        ).strip():
            conversation.ask(question)
        else:
            raise ExpertdError("there is nothing to ask; give a message, or run this in a terminal")


def status(config: StatusConfig) -> None:
    """Show a server's routers and workers. Exit with 1 unless it is ready."""
    from expertd.terminal import status
    from expertd_client import Client

    with _connected(Client, config, timeout=_STATUS_SECONDS, retries=0) as client:
        if not (status.watch if config.watch else status.show)(client, as_json=config.json):
            raise ExpertdError("the server is not ready")


def bench(config: BenchConfig) -> None:
    """Measure a server's tokens/s, and its times to the first token and between tokens."""
    import asyncio

    from expertd.terminal import bench, load
    from expertd_client import AsyncClient

    with _connected(AsyncClient, config, retries=0) as client:
        prompts = load.prompts(config.requests or max(config.concurrency, 4), config.prompt_words)
        try:
            figures = asyncio.run(
                bench.measure(client, prompts, config.concurrency, config.max_tokens, config.model)
            )
        except KeyboardInterrupt:
            raise ExpertdError("interrupted") from None
        bench.report(figures, as_json=config.json)


def _piped() -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", "replace").strip() if sys.stdin else ""


@contextlib.contextmanager
def _connected(kind: type[C], config: ClientConfig, timeout: float = 600, retries: int = 2) -> Iterator[C]:
    """Gives a client, and turns its errors into messages for the terminal."""
    import expertd_client

    try:
        client = kind(config.url, api_key=config.api_key, timeout=timeout, retries=retries)
    except ValueError as error:
        raise ExpertdError(str(error)) from error
    except (ImportError, OSError) as error:
        raise ExpertdError(
            f"cannot use the proxy or the certificates that the environment names: {error}"
        ) from error
    try:
        yield client
    except expertd_client.AuthenticationError as error:
        raise ExpertdError("the API key is missing or wrong; give --api-key or EXPERTD_API_KEY") from error
    except expertd_client.TransportError as error:
        raise ExpertdError(
            f"{error}. Is `expertd serve` running there? --url names another server"
        ) from error
    except expertd_client.ExpertdError as error:
        raise ExpertdError(" ".join(str(error).split())) from error
    except BrokenPipeError:  # as under `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
