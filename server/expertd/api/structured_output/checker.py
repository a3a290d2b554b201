"""A subprocess that reads one grammar a line and writes its compile error. A timeout kills it."""

import json
import signal
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

# llguidance recurses along a chain of `$ref`s. Only the pages that it touches cost memory.
_STACK_BYTES = 1 << 30
_MAX_MESSAGE = 200


def _answer(seconds: float) -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(json.loads(line)), log_level=0)
        matcher.compute_bitmask()  # finds a grammar that nothing satisfies
        error = matcher.get_error().strip().partition("\n")[0]
        error = error.replace("NoExtensionBias", "no text satisfies it")
        problem = error.partition("): ")[2] if error.startswith("at ") else error
        problem = problem.removeprefix("failed to compile JSON schema: ").rstrip(":") or error
        print(json.dumps(problem[:_MAX_MESSAGE]), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer, args=(float(sys.argv[1]),)).start()
