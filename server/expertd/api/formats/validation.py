"""Asks llguidance whether a grammar compiles."""

import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher

MOST_CHARACTERS = 1 << 20
# llguidance recurses along a chain of `$ref`s, and a few thousand overflow a usual stack, which ends the
# process. Only the pages that it touches cost memory.
_STACK_BYTES = 1 << 30
_MOST_MESSAGE = 200
_starting = threading.Lock()


def check_grammar(lark: str) -> None:
    """Raises ValueError if it does not. It releases the GIL, and a large grammar can take seconds."""
    if len(lark) > MOST_CHARACTERS:
        raise ValueError("it is too large")
    with ThreadPoolExecutor(1) as deep:
        with _starting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                verdict = deep.submit(
                    LLMatcher.validate_grammar_with_warnings, LLMatcher.grammar_from_lark(lark)
                )
            finally:
                threading.stack_size(usual)
        failed, messages = verdict.result()
    if failed:
        line = messages[0].strip().partition("\n")[0]
        problem = line.partition("): ")[2] if line.startswith("at ") else line
        raise ValueError(problem.removeprefix("failed to compile JSON schema: ").rstrip(":")[:_MOST_MESSAGE])
