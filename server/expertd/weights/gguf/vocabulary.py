"""Rebuilds the tokenizer files that transformers saves, and the end tokens, from a GGUF file's metadata."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from expertd.runtime.errors import ExpertdError
from expertd.weights.field_checks import require_types
from expertd.weights.gguf.pre_tokenizers import PRE_TOKENIZERS

_Json = dict[str, Any]

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_UNSTATED_PRE = {"qwen2moe": "qwen2", "olmoe": "olmo"}  # files from before May 2024 name no pre-tokenizer
_END_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
# A file has room for few end tokens, so llama.cpp knows the others by their text.
_END_TEXTS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
    | {"<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>", "[e~["}
    | {"<EOT>", "_<EOT>", "[EOT]", "<|return|>", "<|flush|>"}
    | {"<|eom_id|>", "<|call|>", "<|calls|>", "<|tool_response>", "<|observation|>"}  # after a tool call
    | {"<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|file_sep|>"}  # after an infill
    | {"<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"}
)
# The converter makes a control token of whatever looks like one. DeepSeek and Kimi leave these visible.
_VISIBLE = re.compile(r"<\uff5ctool\u2581.+\uff5c>|<\|tool_call(s_section|_argument)?_(begin|end)\|>")
_SCHEMA = {
    f"tokenizer.ggml.{key}": kind
    for key, kind in {
        **dict.fromkeys(("model", "pre"), str),
        "tokens": [str],
        "merges": [str],
        "token_type": [int],
        "scores": [float],
        **{f"{role}_token_id": int for role in (*_ROLES, *_END_ROLES)},
        **dict.fromkeys(("add_bos_token", "add_eos_token", "add_space_prefix"), int),
    }.items()
}
_LONGEST_MERGED = 1024  # finding a token's merges takes the square of its length


@dataclass(frozen=True)
class _Vocabulary:
    tokens: list[str]
    types: list[int]
    roles: dict[str, int]  # the ids of "bos", "eos" and so on


@dataclass(frozen=True)
class _Pipeline:
    """The parts of tokenizer.json that depend on the kind of tokenizer."""

    normalizer: _Json | None
    pre_tokenizers: list[_Json]
    model: _Json
    decoder: _Json
    add_bos: bool


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns what `hub.read_tokenizer_files` does for a folder."""
    kind = metadata.get("tokenizer.ggml.model", "none")
    vocabulary = _vocabulary(metadata)
    if kind in ("none", "no_vocab") or not vocabulary.tokens:
        raise ExpertdError("the GGUF file has no tokenizer; convert the model again with its tokenizer")
    if kind not in _PIPELINES:
        raise ExpertdError(f"the GGUF tokenizer {kind!r} is not supported; give the safetensors model")
    pipeline = _PIPELINES[kind](metadata, vocabulary)
    added = _added_tokens(vocabulary, all_special=kind == "gemma4")
    ids = {token: id for id, token in enumerate(vocabulary.tokens)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": list(added.values()),
        "normalizer": pipeline.normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pipeline.pre_tokenizers},
        "post_processor": _post_processor(metadata, vocabulary, pipeline.add_bos),
        "decoder": pipeline.decoder,
        "model": {"type": "BPE", "vocab": ids} | pipeline.model,
    }
    config: _Json = {"tokenizer_class": "TokenizersBackend", "clean_up_tokenization_spaces": False}
    for role, key in _ROLES.items():
        if (id := vocabulary.roles.get(role)) in added:  # transformers would make any other special
            config[key] = vocabulary.tokens[id]

    files = {"tokenizer.json": _dump(tokenizer)}
    templates = _chat_templates(metadata)
    if templates.keys() == {"default"}:
        files["chat_template.jinja"] = templates["default"].encode()
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return files | {"tokenizer_config.json": _dump(config)}


def end_tokens(metadata: Mapping[str, Any]) -> frozenset[int]:
    return _end_tokens(_vocabulary(metadata))


def _vocabulary(metadata: Mapping[str, Any]) -> _Vocabulary:
    templates = {key: str for key in metadata if key.startswith(_TEMPLATE) and key != f"{_TEMPLATE}s"}
    require_types(dict(metadata), _SCHEMA | templates, "the GGUF file")
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    types = _per_token(metadata, "token_type", TokenType.NORMAL)
    defaults = _SENTENCEPIECE_IDS if metadata.get("tokenizer.ggml.model") == "llama" else {}
    roles = {}
    for role in (*_ROLES, *_END_ROLES):
        id = metadata.get(f"tokenizer.ggml.{role}_token_id", defaults.get(role, -1))
        if id in range(len(tokens)):
            roles[role] = int(id)
    # The converter pads the vocabulary to the embedding's rows. Older ones gave that padding other types.
    size = len(tokens)
    while size - 1 not in roles.values() and size and tokens[size - 1] == f"[PAD{size - 1}]":
        size -= 1
    return _Vocabulary(tokens[:size], types[:size], roles)


def _per_token(metadata: Mapping[str, Any], name: str, default: float) -> list[Any]:
    count = len(metadata.get("tokenizer.ggml.tokens", ()))
    values: list[Any] = metadata.get(f"tokenizer.ggml.{name}") or [default] * count
    if len(values) < count:
        raise ExpertdError(
            f"the GGUF file's tokenizer.ggml.{name} has {len(values)} entries for {count} tokens;"
            " convert the model again"
        )
    return values


def _end_tokens(vocabulary: _Vocabulary) -> frozenset[int]:
    tokens, types = vocabulary.tokens, vocabulary.types
    ends = {
        token: id
        for id, token in enumerate(tokens)
        # To Qwen and Gemma, "</s>" is ordinary HTML. No vocabulary learns "<|...|>" as text.
        if token in _END_TEXTS and (types[id] != TokenType.NORMAL or token.startswith("<|"))
    }
    ends |= {tokens[id]: id for role, id in vocabulary.roles.items() if role in _END_ROLES}
    if ends.keys() & {"<|call|>", "<|calls|>"}:  # in harmony, a turn has several messages
        ends.pop("<|end|>", None)
    if "<|observation|>" in ends and "<|user|>" in tokens:  # GLM ends its turn by starting the next
        ends["<|user|>"] = tokens.index("<|user|>")
    return frozenset(ends.values())


def _added_tokens(vocabulary: _Vocabulary, *, all_special: bool) -> dict[int, _Json]:
    """The tokens that are matched in the text before it is split. Special ones are left out of answers."""
    ends = _end_tokens(vocabulary)
    ordinary = TokenType.NORMAL, TokenType.BYTE
    ids = ends | {id for id, kind in enumerate(vocabulary.types) if kind not in ordinary}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = {}
    for id in sorted(ids):
        if token := vocabulary.tokens[id]:
            visible = vocabulary.types[id] == TokenType.USER_DEFINED or _VISIBLE.fullmatch(token)
            special = all_special or id in ends or not visible
            added[id] = {"id": id, "content": token, "special": special} | flags
    return added


def _byte_level(metadata: Mapping[str, Any], vocabulary: _Vocabulary) -> _Pipeline:
    architecture = metadata.get("general.architecture", "")
    name = metadata.get("tokenizer.ggml.pre") or _UNSTATED_PRE.get(architecture, "default")
    # The converter takes Granite 3 for Refact, but it does not split digits from the spaces before them.
    if name == "refact" and architecture in ("granite", "granitemoe"):
        name = "gpt-2"
    if name not in PRE_TOKENIZERS:
        raise ExpertdError(f"the GGUF pre-tokenizer {name!r} is not supported; give the safetensors model")
    row = PRE_TOKENIZERS[name]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in row.patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return _Pipeline(
        normalizer={"type": "NFC"} if row.nfc else None,
        pre_tokenizers=[*splits, to_bytes],
        model={"merges": _merges(metadata, vocabulary), "ignore_merges": row.ignore_merges},
        decoder=to_bytes,
        add_bos=metadata.get("tokenizer.ggml.add_bos_token", row.add_bos),
    )


def _sentencepiece(metadata: Mapping[str, Any], vocabulary: _Vocabulary) -> _Pipeline:
    gemma = metadata["tokenizer.ggml.model"] == "gemma4"
    pre_tokenizers = []
    decoders: list[_Json] = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.get("tokenizer.ggml.add_space_prefix", not gemma):
        # A text always gains a space. What follows a control token gains one unless it has one, since
        # Mixtral's later templates write that space, and its first ones do not.
        pre_tokenizers = [
            {"type": "Metaspace", "replacement": " ", "prepend_scheme": "first", "split": False},
            {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always", "split": False},
        ]
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model: _Json = {"merges": _merges(metadata, vocabulary), "byte_fallback": True, "fuse_unk": True}
    if "unknown" in vocabulary.roles:
        model["unk_token"] = vocabulary.tokens[vocabulary.roles["unknown"]]
    return _Pipeline(
        normalizer=_replace(" ", _SPACE),
        pre_tokenizers=pre_tokenizers,
        model=model,
        decoder={"type": "Sequence", "decoders": decoders},
        # Gemma 4 needs its BOS token, though its first files say otherwise.
        add_bos=gemma or metadata.get("tokenizer.ggml.add_bos_token", True),
    )


_PIPELINES = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece}


def _merges(metadata: Mapping[str, Any], vocabulary: _Vocabulary) -> Sequence[str | tuple[str, str]]:
    """SentencePiece and tiktoken list none: they join the pair that makes the best token, by score or id."""
    listed: list[str] = metadata.get("tokenizer.ggml.merges", [])
    if listed and metadata["tokenizer.ggml.model"] != "llama":
        return listed
    scores = _per_token(metadata, "scores", 0.0)
    ids = [id for id, kind in enumerate(vocabulary.types) if kind == TokenType.NORMAL]
    ranked = [vocabulary.tokens[id] for id in sorted(ids, key=scores.__getitem__, reverse=True)]
    known = set(ranked)
    return [
        (token[:cut], token[cut:])
        for token in ranked
        if len(token) <= _LONGEST_MERGED
        for cut in range(len(token) - 1, 0, -1)
        if token[cut:] in known and token[:cut] in known
    ]


def _post_processor(metadata: Mapping[str, Any], vocabulary: _Vocabulary, add_bos: bool) -> _Json:
    wanted = {"bos": add_bos, "eos": metadata.get("tokenizer.ggml.add_eos_token", False)}
    specials = {
        role: {"id": role, "ids": [id], "tokens": [vocabulary.tokens[id]]}
        for role, id in vocabulary.roles.items()
        if wanted.get(role)
    }

    def template(*parts: str) -> list[_Json]:
        return [
            {"SpecialToken" if part in specials else "Sequence": {"id": part, "type_id": 0}}
            for part in parts
            if part in ("A", "B", *specials)
        ]

    return {
        "type": "TemplateProcessing",
        "single": template("bos", "A", "eos"),
        "pair": template("bos", "A", "eos", "bos", "B", "eos"),
        "special_tokens": specials,
    }


def _chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    return {
        key.removeprefix(_TEMPLATE).removeprefix(".") or "default": text
        for key, text in metadata.items()
        if text and (key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."))
    }


def _replace(old: str, new: str) -> _Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _dump(content: _Json) -> bytes:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
