"""`--cluster-token-file`: processes that share a folder agree on a secret that nobody had to choose."""

import contextlib
import os
import secrets
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from expertd.config.groups import AuthConfig
from expertd.config.values import parse_secret
from expertd.runtime.errors import ExpertdError

A = TypeVar("A", bound=AuthConfig)


def with_token(config: A) -> A:
    """Fills in the cluster token from its file, unless it is given."""
    if config.cluster_token or not (path := config.cluster_token_file):
        return config
    try:
        if not path.exists():
            _create(path)
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return replace(config, cluster_token=parse_secret(file.read(2048)))
    except OSError as error:
        raise ExpertdError(f"cannot use {path} for the cluster token: {error.strerror}") from error
    except ValueError as error:
        raise ExpertdError(f"{path} holds no cluster token: {error}") from error


def _create(path: Path) -> None:
    """A link appears whole, and fails if another process was first. Only its owner may read it."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        print(secrets.token_hex(16), file=draft, flush=True)
        os.fsync(draft.fileno())
        os.link(draft.name, path)
