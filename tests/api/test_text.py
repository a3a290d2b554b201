import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, pre_tokenizers

from expertd.api.text import TextStream
from expertd.api.tokenizer import Tokenizer
from expertd.models.hub import read_tokenizer_files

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
