"""Granite's log-probabilities against transformers' own, and what its router holds.

Any arguments go to `expertd serve`, as in `--backend transformers`.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import psutil
from servers import MODEL, expertd, processor, running

import expertd_client

CASES = json.loads((Path(__file__).parent.parent / "tests/data/granite-reference.json").read_text())["cases"]
TIMED_TOKENS = 32
PRECISION = next((name for name in ("int8", "int4") if name in " ".join(sys.argv[1:])), "stored")
MAX_ERROR, MIN_AGREEMENT = {"stored": (0.02, 0.97), "int8": (0.035, 0.97), "int4": (0.16, 0.88)}[PRECISION]


def main() -> None:
    errors, agreements = [], []
    with running(expertd(MODEL, *sys.argv[1:])) as server, expertd_client.Client(server.url) as client:
        for case in CASES:
            count = len(case["greedy_ids"])
            answer = client.complete(
                case["prompt_ids"] + case["greedy_ids"], echo=True, logprobs=1, max_tokens=0
            )
            for score, expected in zip(
                answer.choices[0].logprobs[-count:], case["logprobs"][-count:], strict=True
            ):
                errors.append(abs(score.logprob - expected))
                agreements.append(score.logprob == max(score.top.values()))
        began = time.monotonic()
        client.complete("Once", max_tokens=TIMED_TOKENS, temperature=0, ignore_eos=True)
        speed = TIMED_TOKENS / (time.monotonic() - began)
        router = psutil.Process(client.cluster().routers[0].pid)
        held, status = router.memory_full_info().pss, Path(f"/proc/{router.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0])
    error, agreement = statistics.mean(errors), statistics.mean(agreements)
    print(f"mean error {error:.5f}, same best token {agreement:.2%}, {len(errors)} tokens")
    print(f"router: {held >> 20} MiB of PSS, {peak >> 10} MiB of RSS at its peak")
    print(f"one stream: {speed:.1f} tokens/s on {processor()}")
    if error > MAX_ERROR or agreement < MIN_AGREEMENT:
        sys.exit("that misses the accuracy bar")


if __name__ == "__main__":
    main()
