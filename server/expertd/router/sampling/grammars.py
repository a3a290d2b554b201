"""Compiles llguidance's grammars for one model, off the engine's thread."""

import contextlib
import json
import threading
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from expertd.router.sampling.constraint import Grammar, GrammarError

MAX_GRAMMAR_BYTES = 1 << 19
# llguidance recurses along a chain of rules or `$ref`s, and a stack overflow would end the process. This
# holds the longest chain that a grammar has room for. Only the pages that it touches cost memory.
_STACK_BYTES = 1 << 30
_AT_ONCE = 2  # so that one slow grammar does not hold up the rest
_KEPT = 16
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    """`compile` is for any thread. It returns at once, and recent texts are compiled only once."""

    def __init__(self, tokenizer_files: Mapping[str, bytes], end_tokens: Collection[int]) -> None:
        self._files, self._end_tokens = tokenizer_files, sorted(end_tokens)
        self._tokenizer: LLTokenizer | None = None  # until the first grammar
        self._starting, self._loading = threading.Lock(), threading.Lock()
        self._turns = threading.Semaphore(_AT_ONCE)
        self._kept: dict[str, Grammar] = {}  # the last used is last
        self._listing = threading.Lock()

    def compile(self, lark: str) -> Grammar:
        with self._listing:
            known = self._kept.pop(lark, None)
            grammar = self._kept[lark] = known or Future()
            if len(self._kept) > _KEPT:
                del self._kept[next(iter(self._kept))]
        if known:
            return known
        with self._failing(grammar):
            threading.Thread(
                target=self._take_turn, args=(lark, grammar), name="grammar", daemon=True
            ).start()
        return grammar

    def _take_turn(self, lark: str, grammar: Grammar) -> None:
        """The deep stack is a new thread's, so that its pages are given back."""
        deep = threading.Thread(target=self._settle, args=(lark, grammar), name="compiler", daemon=True)
        with self._failing(grammar), self._turns:
            with self._starting:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    deep.start()
                finally:
                    threading.stack_size(usual)
            deep.join()

    @contextlib.contextmanager
    def _failing(self, grammar: Grammar) -> Iterator[None]:
        """Any failure settles the grammar. One that may pass, such as a lack of threads, is not kept."""
        try:
            yield
        except GrammarError as error:
            grammar.set_exception(error)
        except BaseException as error:  # a panic in Rust is no Exception
            with self._listing:
                self._kept = {lark: kept for lark, kept in self._kept.items() if kept is not grammar}
            grammar.set_exception(GrammarError("the grammar cannot be compiled", str(error) or repr(error)))

    def _settle(self, lark: str, grammar: Grammar) -> None:
        with self._failing(grammar):
            grammar.set_result(self._matcher(lark))

    def _matcher(self, lark: str) -> LLMatcher:
        try:
            tokenizer = self._load_tokenizer()
        except BaseException as error:
            raise GrammarError("this model cannot follow a grammar", str(error)) from error
        source = json.dumps({"grammars": [{"lark_grammar": lark}]})
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # finds a grammar that nothing satisfies
        if matcher.is_error():
            why = matcher.get_error().replace("NoExtensionBias", "no text satisfies it")
            raise GrammarError("the grammar is invalid", why)
        return matcher

    def _load_tokenizer(self) -> LLTokenizer:
        if not self._end_tokens:
            raise ValueError("it has no end token; set eos_token_id in its generation_config.json")
        with self._loading:
            if self._tokenizer is None:
                self._tokenizer = LLTokenizer(_tokenizer_json(self._files), eos_token=self._end_tokens)
            return self._tokenizer


def _tokenizer_json(files: Mapping[str, bytes]) -> str:
    """Adds the tokens that only tokenizer_config.json lists, as transformers does."""
    if "tokenizer.json" not in files:
        raise ValueError("it has no tokenizer.json; write one with its tokenizer's save_pretrained")
    content = json.loads(files["tokenizer.json"])
    listed = json.loads(files.get("tokenizer_config.json", b"{}")).get("added_tokens_decoder") or {}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = {int(id): flags | entry | {"id": int(id)} for id, entry in listed.items()}
    added |= {entry["id"]: entry for entry in content.get("added_tokens") or ()}
    return json.dumps(
        content | {"added_tokens": [added[id] for id in sorted(added)], "truncation": None, "padding": None}
    )
