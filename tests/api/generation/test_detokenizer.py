import inspect

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Core
from transformers.utils.chat_template_utils import render_jinja_template

from expertd.api.generation.detokenizer import Detokenizer, StopChecker
from expertd.api.generation.output_processor import OutputProcessor
from expertd.api.generation.request import GenerationRequest, Prompt
from expertd.api.generation.tokenizer import Tokenizer
from expertd.api.parsers import OutputSpec
from expertd.weights.hub import read_tokenizer_files
from expertd_protos import router_pb2
from tests.support import models as support

words = st.text("ab🦊語\u2028", max_size=12)


@given(words, st.lists(words.filter(bool), max_size=1), st.integers(1, 6))
def test_any_split_gives_the_text_before_the_stop_string(text, stops, size):
    stream, filter, data, joined = Detokenizer(), StopChecker(stops), text.encode(), ""
    for at in range(0, len(data) + 1, size):
        joined += filter.push(stream.push(data[at : at + size], last=at + size > len(data)))
        if filter.found:
            break
    assert joined + filter.flush() == (text.partition(stops[0])[0] if stops else text)
    assert filter.found == next((stop for stop in stops if stop in text), None)


def test_only_what_may_become_a_stop_string_is_held_back():
    stops = StopChecker(["END", "\n\n"])
    assert [stops.push(piece) for piece in ("ok E", "N", "d\n", "E")] == ["ok ", "", "ENd", "\n"]
    assert stops.flush() + Detokenizer().push(b"\xf0", last=True) == "E\ufffd"


def test_sentencepiece_tokens_give_the_text_that_the_tokenizer_decodes(tmp_path):
    vocab = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Core(models.BPE({token: id for id, token in enumerate(vocab)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=1)]
    core.decoder = decoders.Sequence(steps)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    tokenizer = Tokenizer(read_tokenizer_files(tmp_path), context=100)
    tokens, _ = tokenizer.encode("ab a🦊\n é")
    stream = Detokenizer(skip_leading_space=tokenizer.adds_leading_space)
    text = "".join(stream.push(tokenizer.piece(token)) for token in tokens)
    assert text == core.decode(tokens) == "ab a🦊\n é"
    with pytest.raises(ValueError, match="no chat template"):
        tokenizer.render([{"role": "user", "content": "a"}])


def test_no_template_variable_can_reach_a_parameter_of_transformers_renderer(tmp_path):
    support.tokenizer().save_pretrained(tmp_path)
    reserved = Tokenizer(read_tokenizer_files(tmp_path), 100).reserved_variables
    assert inspect.signature(render_jinja_template).parameters.keys() - reserved == {"documents"}


def test_a_chat_with_channels_shows_only_its_final_one(tmp_path):
    words = support.tokenizer()
    marks = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>"]
    words.add_tokens([AddedToken(mark, special=True) for mark in marks], special_tokens=True)
    words.save_pretrained(tmp_path)
    tokenizer = Tokenizer(read_tokenizer_files(tmp_path), 100)
    said = "<|channel|>analysis<|message|>final STOP<|end|>"
    said += "<|start|>assistant<|channel|>final<|message|>Paris. STOP"
    chat = Prompt([1], parser=lambda: tokenizer.format.parser(OutputSpec(), "<|start|>assistant"))
    answers = []
    for prompt, stops in [(chat, ["STOP"]), (Prompt([1]), [])]:
        choice = OutputProcessor(tokenizer, GenerationRequest([prompt], "prompt", None, stop=stops), 0)
        deltas = [choice.process(router_pb2.Output(token=token)) for token in words.encode(said)]
        answers.append(("".join(one.reasoning for one in deltas), "".join(one.text for one in deltas)))
    assert answers == [("final STOP", "Paris. "), ("", "analysisfinal STOPassistantfinalParis. STOP")]
