"""Kimi publishes tiktoken's ranks, and code of its own to read them. This reads them without that code."""

import base64
from collections.abc import Mapping
from pathlib import Path

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from expertd.runtime.errors import ExpertdError
from expertd.weights.checkpoint import read_json
from expertd.weights.gguf.vocabulary import tokenizer_files

_RESERVED = 256  # control tokens that follow the ranks, whether or not the config names them


def converted_tokenizer(ranks: Path, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Adds a tokenizer.json to the `files` of the folder, by way of what a GGUF file would say of it."""
    config, letters = read_json(ranks.with_name("tokenizer_config.json")), bytes_to_unicode()
    try:
        lines = (line.split() for line in ranks.read_bytes().splitlines() if line)
        by_rank = {int(rank): base64.b64decode(token, validate=True) for token, rank in lines}
        tokens = ["".join(letters[byte] for byte in by_rank[rank]) for rank in range(len(by_rank))]
        added = {int(id): token for id, token in config["added_tokens_decoder"].items()}
        types = [TokenType.NORMAL] * len(tokens)
        for id in range(len(tokens), len(tokens) + _RESERVED):
            token = added.get(id, {"content": f"<|reserved_token_{id}|>"})
            tokens.append(token["content"])
            types.append(TokenType.CONTROL if token.get("special", True) else TokenType.USER_DEFINED)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ExpertdError(f"{ranks} or its tokenizer_config.json is damaged; download them again") from error
    named = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    keys = {
        f"{role}_token_id": tokens.index(config[key])
        for role, key in named.items()
        if config.get(key) in tokens
    }
    keys_of_all = {"model": "gpt2", "pre": "kimi-k2", "tokens": tokens, "token_type": types}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (keys | keys_of_all).items()}
    if "chat_template.jinja" not in files and isinstance(config.get("chat_template"), str):
        metadata["tokenizer.chat_template"] = config["chat_template"]
    kept = {name: files[name] for name in ("chat_template.jinja", "generation_config.json") if name in files}
    return kept | tokenizer_files(metadata)
