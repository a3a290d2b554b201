"""How byte-level BPE splits text into words. A GGUF file gives only a name, in `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # in Oniguruma's syntax; each splits the pieces that the one before left
    nfc: bool = False
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    add_bos: bool = False  # for a file that does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"


def _cl100k(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _o200k(number: str, suffix: str = f"{_CONTRACTION}?", only: str = "", tail: str = r"\r\n/") -> str:
    """Splits at a change of case too. `only` narrows the letters, and `tail` may follow punctuation."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    word = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[{tail}]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_KIMI_K2 = r"\p{Han}+|" + _o200k(_DIGITS, only=r"&&[^\p{Han}]", tail=r"\r\n")
_DEEPSEEK_CJK = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_OMITTED = (  # the cased letters that its list lacks
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d50}-\x{10d8f}\x{16e40}-\x{1dfff}"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_DEEPSEEK_OMITTED}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_ROWS = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 gigachat jais mellum exaone4 trillion granite-docling a.x-4.0": PreTokenizer((_GPT2,)),
    "olmo mpt": PreTokenizer((_GPT2,), nfc=True),
    "refact starcoder smollm codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), nfc=True),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_cl100k(_DIGIT),), nfc=True),
    "qwen35": PreTokenizer((_cl100k(_DIGIT, r"\p{L}\p{M}"),)),  # llama.cpp's ids keep marks decomposed
    "stablelm2 hunyuan solar-open grok-2 megrez kormo": PreTokenizer((_cl100k(_DIGIT),)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_cl100k(_DIGIT),)),
    "laguna": PreTokenizer((r"[^\n]+|\n+", _cl100k(_DIGIT))),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_cl100k(_DIGITS),)),
    "glm4 glm5": PreTokenizer((_cl100k(_DIGITS),), ignore_merges=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2": PreTokenizer(
        (_cl100k(_DIGITS),), ignore_merges=True, add_bos=True
    ),
    "gpt-4o llama4": PreTokenizer((_o200k(_DIGITS),), ignore_merges=True),
    "minimax-m2 kanana2": PreTokenizer((_o200k(_DIGITS),)),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _o200k(_DIGITS))),
    "tekken": PreTokenizer((_o200k(_DIGIT, suffix=""),), ignore_merges=True, add_bos=True),
    "kimi-k2": PreTokenizer((_KIMI_K2,), ignore_merges=True),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_V2),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}
