"""Text to tokens, and each token to its bytes."""

import functools
import inspect
import io
import json
import re
import tempfile
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from expertd.api.generation.control_tokens import ControlTokens
from expertd.api.generation.detokenizer import Detokenizer
from expertd.api.generation.renderer import ChatRenderer
from expertd.api.generation.windows import encode_windows
from expertd.api.http.errors import invalid
from expertd.api.http.json_limits import MAX_CHARACTERS
from expertd.api.parsers import detect
from expertd.runtime.errors import ExpertdError
from expertd.runtime.imports import torch_hidden
from expertd.weights.hub import TOKENIZER_FILES

# Byte-level vocabularies write a printable byte as itself, and the others as code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
MAX_COUNTED = 1 << 20  # tokens in a text that is only counted, and need not fit the context


class TooLong(Exception):
    """A text has far more tokens than the context."""


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes], context: int, template: str | None = None) -> None:
        """`template` takes the place of the model's chat template."""
        self._context = context
        self._hf = _load(files)
        if template:
            self._hf.chat_template = template
        self._backend = self._hf.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self._added = {token: entry.content.encode() for token, entry in added.items()}
        named = self._hf.chat_template or ""
        source = "\n".join(named.values()) if isinstance(named, dict) else named
        self.format = detect(source, {entry.content: token for token, entry in added.items()})
        self.hidden_in_chat = frozenset(
            one for one in self.special if added[one].content not in self.format.markers
        )
        self._controls = ControlTokens(self._backend, source)
        self.renderer = ChatRenderer(self._hf, source, self.format, self._controls)
        # These would reach transformers and not the template, and one of them is another template.
        parameters = inspect.signature(self._hf.apply_chat_template).parameters
        self.reserved_variables = (parameters.keys() | {"messages", "conversations", "self"}) - {"documents"}

        decoder = json.dumps(json.loads(self._backend.to_str())["decoder"])
        self._byte_level = '"ByteLevel"' in decoder
        # SentencePiece marks the first word with a space too, which is no part of the text.
        word = self.encode("a", special_tokens=False)[0]
        self.adds_leading_space = not self._byte_level and b"".join(map(self.piece, word)).startswith(b" ")

    def encode(
        self, text: str, *, special_tokens: bool = True, counting: bool = False
    ) -> tuple[list[int], Sequence[int]]:
        """The tokens, and where each starts in the text. It releases the GIL."""
        tokens, starts = list[int](), array("i")
        for ids, offsets, base in encode_windows(self._backend, text, special_tokens=special_tokens):
            tokens += ids
            self._check_length(tokens, counting=counting)
            starts.extend(base + start for start, _ in offsets)
        return tokens, starts

    def decode(self, tokens: Iterable[int], param: str = "prompt") -> tuple[str, Sequence[int]]:
        """The text of valid ids, and where each starts in it."""
        stream, text, starts = (
            Detokenizer(skip_leading_space=self.adds_leading_space),
            io.StringIO(),
            array("i"),
        )
        piece = functools.cache(self.piece)
        for token in tokens:
            starts.append(stream.length)
            text.write(stream.push(piece(token)))
            if stream.length > MAX_CHARACTERS:
                raise invalid(param, f"the text may have at most {MAX_CHARACTERS:,} characters")
        return text.getvalue() + stream.push(b"", last=True), starts

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """Returns a prompt for `encode_chat`. Raises ValueError if the template refuses the messages."""
        return self.renderer.render(messages, **variables)

    def encode_chat(self, prompt: str, *, counting: bool = False) -> list[int]:
        """Encodes a rendered prompt, in which only the template's own text makes control tokens."""
        if not self._controls.has_placeholders(prompt):
            return self.encode(prompt, special_tokens=False, counting=counting)[0]
        tokens: list[int] = []
        for part in self._controls.encode(prompt):
            tokens += part
            self._check_length(tokens, counting=counting)
        return tokens

    def piece(self, token: int) -> bytes:
        """Returns a token's bytes, which may be part of a character. Padding ids have none."""
        if token in self._added:
            return bytes(self._added[token])
        name: str = self._backend.id_to_token(token) or ""
        if self._byte_level and all(character in _BYTE_OF for character in name):
            return bytes(_BYTE_OF[character] for character in name)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return name.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def label(self, token: int) -> str:
        """A token's name in log-probabilities, written as OpenAI does."""
        piece = self.piece(token)
        try:
            return piece.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _check_length(self, tokens: list[int], *, counting: bool) -> None:
        """A text that is not far too long is encoded to its end, so that the error can give its length."""
        if len(tokens) > max(2 * self._context, MAX_COUNTED if counting else 1 << 16):
            raise TooLong


def import_transformers() -> Any:
    with torch_hidden():
        from transformers import AutoTokenizer

    return AutoTokenizer


def _load(files: Mapping[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name in files.keys() & set(TOKENIZER_FILES):
            Path(folder, name).write_bytes(files[name])
        try:
            tokenizer = import_transformers().from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each of its backends has its own types
            reason = " ".join(str(error).split())
            raise ExpertdError(f"cannot load the model's tokenizer: {reason}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ExpertdError("cannot load the model's tokenizer: it needs a tokenizer.json")
    return tokenizer
