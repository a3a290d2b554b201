from types import SimpleNamespace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Core

from expertd.api.channels import MARKS
from expertd.api.job import Prompt, _Choice
from expertd.api.router_client import Served
from expertd.api.text import TextStream
from expertd.api.tokenizer import Tokenizer
from expertd.models.hub import read_tokenizer_files
from expertd_protos import router_pb2
from tests.support import models as support

words = st.text("ab🦊語\u2028", max_size=12)


@given(words, st.lists(words.filter(bool), max_size=1), st.integers(1, 6))
def test_any_split_gives_the_text_before_the_stop_string(text, stops, size):
    stream, data, joined = TextStream(stops), text.encode(), ""
    for at in range(0, len(data) + 1, size):
        joined += stream.push(data[at : at + size], last=at + size > len(data))
        if stream.stopped:
            break
    assert joined == (text.partition(stops[0])[0] if stops else text)
    assert stream.stopped == any(stop in text for stop in stops)


def test_only_what_may_become_a_stop_string_is_held_back():
    stream = TextStream(["END", "\n\n"])
    assert [stream.push(piece) for piece in (b"ok E", b"N", b"d\n", b"E")] == ["ok ", "", "ENd", "\n"]
    assert stream.push(b"\xf0", last=True) == "E\ufffd"


def test_sentencepiece_tokens_give_the_text_that_the_tokenizer_decodes(tmp_path):
    vocab = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Core(models.BPE({token: id for id, token in enumerate(vocab)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=1)]
    core.decoder = decoders.Sequence(steps)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    tokenizer = Tokenizer(read_tokenizer_files(tmp_path), context=100)
    tokens, _ = tokenizer.encode("ab a🦊\n é")
    stream = TextStream(skip_leading_space=tokenizer.adds_leading_space)
    assert (
        "".join(stream.push(tokenizer.piece(token)) for token in tokens)
        == core.decode(tokens)
        == "ab a🦊\n é"
    )
    with pytest.raises(ValueError, match="no chat template"):
        tokenizer.encode_chat([{"role": "user", "content": "a"}])


def test_a_chat_with_channels_shows_only_its_final_one(tmp_path):
    words = support.tokenizer()
    words.add_tokens([AddedToken(mark.decode(), special=True) for mark in MARKS], special_tokens=True)
    words.save_pretrained(tmp_path)
    served = Served(None, Tokenizer(read_tokenizer_files(tmp_path), 100))
    said = "<|channel|>analysis<|message|>final STOP<|end|>"
    said += "<|start|>assistant<|channel|>final<|message|>Paris. STOP"
    texts = []
    for chat in (True, False):
        job = SimpleNamespace(
            served=served, body=SimpleNamespace(stop=["STOP"] * chat), starts_text=chat, echo=False
        )
        choice = _Choice(job, 0, Prompt([1]))
        texts.append(
            "".join(choice.take(router_pb2.Output(token=token)).text for token in words.encode(said))
        )
    assert texts == ["Paris. ", "analysisfinal STOPassistantfinalParis. STOP"]
