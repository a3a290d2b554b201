import json
import subprocess
import sys
from pathlib import Path

import llguidance
import pytest
import tokenizers
from gguf import TokenType

from expertd.api.generation.detokenizer import Detokenizer
from expertd.api.generation.tokenizer import Tokenizer
from expertd.router.sampling.grammars import Grammars
from expertd.runtime.errors import ExpertdError
from expertd.weights import hub
from expertd.weights.gguf.header import read_header
from expertd.weights.gguf.pre_tokenizers import PRE_TOKENIZERS
from expertd.weights.gguf.vocabulary import end_tokens, tokenizer_files
from tests.support.formats import ARGUMENTS, DEEPSEEK, FAMILIES, WEATHER
from tests.support.ggufs import LLAMA_CPP

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SEPARATOR = "\n__ggml_vocab_test__\n"
CONTEXT = 4096
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": WEATHER.name, "parameters": WEATHER.parameters}}]
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CPP.exists(), reason="run `make llama-cpp`")


def read(path):
    with path.open("rb") as stream:
        return read_header(stream, path.name, vocabulary=True).metadata


def examples(name):
    """llama.cpp's texts, each with the ids that it expects."""
    stem = f"{LLAMA_CPP}/models/ggml-vocab-{name}.gguf"
    texts = Path(f"{stem}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{stem}.out").read_text().splitlines()
    return [(text, [int(id) for id in line.split()]) for text, line in zip(texts, lines, strict=True)]


def small(control=(), user=(), normal=(), template=None, **keys):
    """The metadata of a vocabulary of bytes and these tokens. A role, such as `eos`, is given as its text."""
    groups = {
        TokenType.NORMAL: [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *normal],
        TokenType.CONTROL: control,
        TokenType.USER_DEFINED: user,
    }
    tokens = [token for group in groups.values() for token in group]
    for role in keys.keys() & {"bos", "eos", "eot", "eom", "padding"}:
        keys[f"{role}_token_id"] = tokens.index(keys.pop(role))
    types = [kind.value for kind, group in groups.items() for _ in group]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": types} | keys
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | ({"tokenizer.chat_template": template} if template else {})


def load(metadata):
    return Tokenizer(tokenizer_files(metadata), CONTEXT)


def backend(metadata):
    return tokenizers.Tokenizer.from_buffer(tokenizer_files(metadata)["tokenizer.json"])


def named(metadata, ids):
    return [metadata["tokenizer.ggml.tokens"][id] for id in ids]


def decode(tokenizer, ids):
    stream = Detokenizer(skip_leading_space=tokenizer.adds_leading_space)
    return "".join(stream.push(tokenizer.piece(id)) for id in ids)


def vocabularies(*names, marks=()):
    return [pytest.param(name, marks=marks) for name in names]


@needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    vocabularies("llama-spm", "refact", "mpt")
    + vocabularies("qwen2", "qwen35", "llama-bpe", "gemma-4", "deepseek-llm", marks=pytest.mark.slow)
    + vocabularies("deepseek-coder", "falcon", "gpt-2", "phi-3", marks=pytest.mark.slow),
)
def test_llama_cpps_vocabularies_give_the_expected_ids_and_decode_back(name):
    metadata = read(LLAMA_CPP / f"models/ggml-vocab-{name}.gguf")
    files = tokenizer_files(metadata)
    tokenizer = Tokenizer(files, CONTEXT)
    cases = examples(name)
    assert len(cases) > 40
    for text, ids in cases:
        assert tokenizer.encode(text, special_tokens=False)[0] == ids, text
        assert decode(tokenizer, ids) == text

    if name in ("llama-spm", "gemma-4", "qwen2"):  # one of each kind
        grammars = Grammars(files, end_tokens(metadata))
        matcher = grammars.compile('start: "Hello, " /[a-z]+/ " 🦙"').result()
        ids = grammars._load_tokenizer().tokenize_str("Hello, you 🦙")
        assert b"".join(map(tokenizer.piece, ids)).decode() == "Hello, you 🦙"
        assert matcher.consume_tokens(ids)
        assert matcher.is_accepting()


@pytest.mark.slow
@needs_llama_cpp
def test_granites_gguf_behaves_as_its_own_tokenizer(tmp_path):
    folder, path = hub.locate(GRANITE), tmp_path / "granite.gguf"
    converter = [sys.executable, "-B", LLAMA_CPP / "convert_hf_to_gguf.py"]
    subprocess.run([*converter, "--vocab-only", "--outfile", path, folder], check=True, capture_output=True)
    metadata = read(path)
    both = tokenizer_files(metadata), hub.read_tokenizer_files(folder)
    ours, own = (Tokenizer(files, CONTEXT) for files in both)

    variables = {"tools": TOOLS, "add_generation_prompt": True}
    prompt = own.render(HELLO, **variables)
    assert WEATHER.name in prompt
    assert ours.render(HELLO, **variables) == prompt
    for text in [prompt, "Steps:\n\n1. Go\n   2. Stop", *(text for text, _ in examples("refact"))]:
        assert ours.encode(text) == own.encode(text), text
    assert (ours.format.name, ours.format.markers) == ("granite", own.format.markers)
    assert (ours.special, ours.hidden_in_chat) == (own.special, own.hidden_in_chat)
    assert named(metadata, sorted(end_tokens(metadata))) == ["<|end_of_text|>", "<fim_pad>", "<reponame>"]

    ids = range(len(metadata["tokenizer.ggml.tokens"]))
    assert [ours.piece(id) for id in ids] == [own.piece(id) for id in ids]
    first, second = (
        [(words.decode_bytes([id]), words.is_special_token(id)) for id in range(words.vocab_size)]
        for words in (Grammars(files, [0])._load_tokenizer() for files in both)
    )
    assert first == second


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("olmo", ["camelCase", "'s", " 12345", "中文x", "./", "\n", "\n", "1"]),
        ("glm4", ["camelCase", "'s", " ", "123", "45", "中文x", "./\n\n", "1"]),
        ("gpt-4o", ["camel", "Case's", " ", "123", "45", "中文x", "./\n\n", "1"]),
        ("tekken", ["camel", "Case", "'s", " ", *"12345", "中文x", "./\n\n", "1"]),
        ("kimi-k2", ["camel", "Case's", " ", "123", "45", "中文", "x", "./\n\n", "1"]),
        ("deepseek-v3", ["camelCase", "'s", " ", "123", "45", "中文", "x", "./\n\n", "1"]),
    ],
)
def test_pre_tokenizers_without_a_vocabulary_file_split_as_their_models_do(pre, words):
    text = "camelCase's 12345中文x./\n\n1"
    spans = backend(small(pre=pre)).pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in spans] == words


def test_every_pre_tokenizer_keeps_all_of_the_text():
    text = "  I'LL pay $1,234.50\r\n\tдж 中文 🦙 \n"
    for pre in PRE_TOKENIZERS:
        tokenizer = backend(small(pre=pre))
        assert tokenizer.decode(tokenizer.encode(text).ids) == text, pre


def test_a_file_that_names_no_pre_tokenizer_takes_that_of_its_architecture():
    old = small(pre="") | {"general.architecture": "qwen2moe"}
    assert tokenizer_files(old) == tokenizer_files(small(pre="qwen2")) != tokenizer_files(small(pre=""))


def test_qwen_composes_accents_as_its_own_tokenizer_does():
    tokenizer = backend(small(pre="qwen2"))
    assert tokenizer.encode("e\u0301").ids == tokenizer.encode("\u00e9").ids


def test_a_vocabulary_without_merges_is_ranked_by_id():
    tokenizer = backend(small(normal=["bc", "ab", "bcd"], pre="kimi-k2"))
    assert tokenizer.encode("abcd").tokens == ["a", "bcd"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["a"]),
        ({"add_bos_token": True}, ["<s>", "a"]),
        ({"add_bos_token": True, "add_eos_token": True}, ["<s>", "a", "</s>"]),
        ({"pre": "llama-bpe"}, ["<s>", "a"]),
        ({"pre": "llama-bpe", "add_bos_token": False}, ["a"]),
        ({"model": "llama", "normal": ["▁"]}, ["<s>", "▁", "a"]),
        ({"model": "llama", "normal": ["▁"], "add_space_prefix": False}, ["<s>", "a"]),
        ({"model": "gemma4", "add_bos_token": False}, ["<s>", "a"]),
    ],
)
def test_the_file_or_its_kind_says_what_surrounds_a_text(keys, expected):
    metadata = small(["<s>", "</s>"], bos="<s>", eos="</s>", **keys)
    assert named(metadata, load(metadata).encode("a")[0]) == expected


def test_sentencepiece_has_one_space_after_a_control_token_whether_or_not_the_template_writes_it():
    metadata = small(["<s>"], normal=["▁"], model="llama", bos="<s>")
    ids = load(metadata).encode("<s> a<s>b", special_tokens=False)[0]
    assert named(metadata, ids) == ["<s>", "▁", "a", "<s>", "▁", "b"]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_markers_are_single_tokens_that_reach_its_parser(name):
    family = FAMILIES[name]
    control = [token for token in family.tokens if token.startswith(("<|", "<\uff5c", "["))]
    user = [token for token in family.tokens if token not in control]
    template = "{{ tools }}{% raw %}" + family.signs + family.thought + family.calls + "{% endraw %}"
    metadata = small([*control, "<|endoftext|>"], user, template=template)
    tokenizer = load(metadata)
    assert (tokenizer.format.name, tokenizer.format.markers) == (
        family.format().name,
        family.format().markers,
    )
    assert named(metadata, tokenizer.hidden_in_chat) == ["<|endoftext|>"]
    assert named(metadata, tokenizer.encode("".join(family.tokens))[0]) == list(family.tokens)


def test_only_control_tokens_are_special():
    kimi = "<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
    control = ["<|im_start|>", "<|tool_call|>"]
    metadata = small([*control, *DEEPSEEK, *kimi], ["<think>", "  "], bos="a", padding="b")
    tokenizer = load(metadata)
    assert named(metadata, sorted(tokenizer.special)) == control
    assert decode(tokenizer, tokenizer.encode(f"<think>  {ARGUMENTS}")[0]) == f"<think>  {ARGUMENTS}"


@pytest.mark.parametrize("kind", [TokenType.UNUSED, TokenType.USER_DEFINED])
def test_padding_has_no_text_and_moves_no_id(kind):
    metadata = small(["[PAD256]", "<|im_end|>", "[PAD258]", "[PAD259]"])
    metadata["tokenizer.ggml.token_type"][256:] = TokenType.UNUSED, TokenType.CONTROL, kind, kind
    tokenizer = load(metadata)
    assert tokenizer.encode("<|im_end|>")[0] == [257]
    assert tokenizer.special == {256, 257}
    assert tokenizer.piece(258) == tokenizer.piece(259) == b""
    assert llguidance.LLTokenizer(tokenizer_files(metadata)["tokenizer.json"].decode()).vocab_size == 258


def test_a_template_sees_the_special_tokens():
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ pad_token }}"
    metadata = small(["<s>", "</s>", "<pad>"], template=template, bos="<s>", eos="</s>", padding="<pad>")
    assert tokenizer_files(metadata)["chat_template.jinja"] == template.encode()
    assert load(metadata).render(HELLO) == "<s>Hello</s><pad>"


def test_a_request_with_tools_takes_the_tool_use_template():
    tokenizer = load(
        small(template="plain")
        | {
            "tokenizer.chat_template.tool_use": '<tool_call>{{ tools | length }}"arguments"</tool_call>',
            "tokenizer.chat_templates": ["tool_use"],
        }
    )
    assert tokenizer.format.name == "hermes"
    assert tokenizer.render(HELLO) == "plain"
    assert tokenizer.render(HELLO, tools=TOOLS).startswith("<tool_call>1")


def test_a_file_without_a_template_chats_only_with_one_given():
    files = tokenizer_files(small())
    assert files.keys() == {"tokenizer.json", "tokenizer_config.json"}
    with pytest.raises(ValueError, match="no chat template"):
        Tokenizer(files, CONTEXT).render(HELLO)
    assert Tokenizer(files, CONTEXT, "{{ messages[0].content }}").render(HELLO) == "Hello"


@pytest.mark.parametrize(
    ("ends", "others", "keys"),
    [
        (["<a>", "<b>", "<c>"], ["<d>"], {"eos": "<a>", "eot": "<b>", "eom": "<c>", "bos": "<d>"}),
        (["<|im_end|>", "<|endoftext|>"], ["<|im_start|>"], {"normal": ["</s>"]}),
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>"], {"eos": "<|return|>"}),
        (["<|return|>", "<|call|>"], ["<|end|>"], {"eot": "<|end|>"}),
        (["<|endoftext|>", "<|user|>", "<|observation|>"], ["<|assistant|>"], {"eos": "<|endoftext|>"}),
        (["<|endoftext|>", "<|end|>"], ["<|user|>"], {}),
        ([], ["<a>"], {"eos_token_id": 2**32 - 1}),
    ],
    ids=["roles", "qwen", "gpt-oss", "gpt-oss-with-eot", "glm", "phi", "out-of-range"],
)
def test_end_tokens(ends, others, keys):
    metadata = small([*ends, *others], **keys)
    assert named(metadata, sorted(end_tokens(metadata))) == ends


def test_an_end_token_that_a_fine_tune_left_ordinary_is_special():
    metadata = small(normal=["<|im_end|>"])
    tokenizer = load(metadata)
    assert end_tokens(metadata) == tokenizer.special == set(tokenizer.encode("<|im_end|>")[0]) == {256}


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (small(model="rwkv"), "tokenizer 'rwkv' is not supported"),
        (small(pre="next\nyear"), r"pre-tokenizer 'next\\nyear' is not supported"),
        (small(token_type=[1, 1]), "token_type has 2 entries for 256 tokens"),
        ({"tokenizer.ggml.model": "no_vocab"}, "has no tokenizer"),
        ({}, "has no tokenizer"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_gets_one_line(metadata, message):
    with pytest.raises(ExpertdError, match=message) as caught:
        tokenizer_files(metadata)
    assert "\n" not in str(caught.value)


def test_building_imports_neither_torch_nor_transformers():
    code = (
        "import json, sys; from expertd.weights.gguf.vocabulary import tokenizer_files;"
        "tokenizer_files(json.load(sys.stdin)); print({'torch', 'transformers'} & sys.modules.keys())"
    )
    run = subprocess.run(
        [sys.executable, "-c", code], input=json.dumps(small()), capture_output=True, text=True
    )
    assert run.stdout == "set()\n", run.stderr
