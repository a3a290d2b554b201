"""A text that is encoded in windows has the tokens that it has when it is encoded whole."""

import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from expertd.api.generation import windows
from expertd.api.http.errors import ApiError

PROSE = Path(windows.__file__).read_text()
PIECES = [*PROSE.splitlines(keepends=True), "<s>", "\N{FOX FACE}", "語", "e\u0301", "a", " ", "\n", "7", "="]
DIGITS = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")


def trained(kind):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "bytes":
        core.normalizer = normalizers.NFC()
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [DIGITS, pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
    else:  # as SentencePiece: it marks the start, and merges across words
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>"], show_progress=False)
    core.train_from_iterator(
        [piece * count for piece in PIECES for count in (1, 1 + 99 // len(piece))], trainer
    )
    core.post_processor = processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 0)])
    return core


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "_WINDOW", 2048)
    monkeypatch.setattr(windows, "_MARGIN", 256)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_windows_change_no_token(kind):
    core, draw = trained(kind), random.Random(0)
    for special in [True, False] * 5:
        pieces = draw.choices(PIECES, k=300) + [one * draw.randrange(3000) for one in PIECES[-9:]]
        text = "".join(draw.sample(pieces, len(pieces)))
        parts = list(windows.encode_windows(core, text, special_tokens=special))
        whole = core.encode(text, add_special_tokens=special)
        assert len(parts) > 5 and [id for part in parts for id in part.ids] == whole.ids
        starts = [part.base + start for part in parts for start, _ in part.offsets]
        assert starts[:-1] == [start for start, _ in whole.offsets[:-1]]


def test_a_token_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(windows, "_WIDEST", 8192)
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    assert [part.ids for part in windows.encode_windows(core, "a" * 8192, special_tokens=False)] == [[0]]
    with pytest.raises(ApiError, match="repeats"):
        list(windows.encode_windows(core, "a" * 8193, special_tokens=False))
