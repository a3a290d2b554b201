"""Kimi's ranks, against tiktoken."""

import base64
import json

import pytest
import tiktoken
from tiktoken._educational import bpe_train

from expertd.api.generation.tokenizer import _load
from expertd.runtime.errors import ExpertdError
from expertd.weights.gguf.pre_tokenizers import PRE_TOKENIZERS
from expertd.weights.hub import read_tokenizer_files

TEXT = "The theme's thesis, 汉字汉字 and 123456 then    THERE'S\r\n\nnaïve 🦊 the other brother " * 2
(PATTERN,) = PRE_TOKENIZERS["kimi-k2"].patterns
RANKS = bpe_train(TEXT, 290, r"\S+|\s+", visualise=None)
SPECIAL = {"[BOS]": 290, "[EOS]": 291, "<|im_end|>": 292, "<|tool_call_begin|>": 295}


@pytest.fixture
def folder(tmp_path):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in RANKS.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {id: {"content": text, "special": "tool" not in text} for text, id in SPECIAL.items()}
    config = {
        "added_tokens_decoder": added,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "hi",
    }
    config |= {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["own.Code", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k2"}')
    return tmp_path


def test_ids_are_tiktokens(folder):
    ours, text = _load(read_tokenizer_files(folder)), f"[BOS]{TEXT}<|tool_call_begin|>these<|im_end|>"
    oracle = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=SPECIAL)
    ids = ours.encode(text)
    assert ids == oracle.encode(text, allowed_special="all") and len(ids) < len(text)
    assert ours.decode(ids, skip_special_tokens=True) == f"{TEXT}<|tool_call_begin|>these"
    assert (ours.eos_token_id, ours.chat_template) == (291, "hi")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("tiktoken.model", "version https://git-lfs", "damaged"), ("config.json", "{}", "needs its own code")],
)
def test_what_cannot_be_read_is_named(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(ExpertdError, match=message):
        read_tokenizer_files(folder)
