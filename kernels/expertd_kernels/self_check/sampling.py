"""Checks of sampling and of log-probabilities, at one size of vocabulary."""

import itertools
from functools import cache

import numpy as np
import torch
from torch import Tensor

from expertd_kernels.interface import Sampling
from expertd_kernels.on_device import sampling_settings
from expertd_kernels.self_check.bench import Bench
from expertd_kernels.self_check.tolerance import rounding_of

_ROWS = [
    Sampling(0.0, 0, 1.0, 0.5),
    Sampling(1.0, 0, 1.0, 0.37),
    Sampling(2.0, 20, 1.0, 0.81),
    Sampling(1.0, 0, 0.9, 0.58),
    Sampling(2.0, 0, 1.0, 0.23, 0.05),
    Sampling(1.5, 40, 0.8, 0.66, 0.001),
]
_MARGIN = 1e-5  # float32 may put a boundary on either side of a draw, or a top_p, that is this near it
_SCORED = 20


def check_sampling(bench: Bench, vocab: int) -> None:
    @cache
    def case() -> tuple[Tensor, list[Sampling], list[int]]:
        """Logits with ties and masks, and the rows whose tokens are beyond doubt."""
        logits = (16 * bench.floats(len(_ROWS), vocab)).round() / 4
        logits[:, 1::7] = -torch.inf
        near = [_tokens_near(bench, row, how) for row, how in zip(logits, _ROWS, strict=True)]
        clear = [n for n, tokens in enumerate(near) if len(tokens) == 1]
        return logits[clear], [_ROWS[n] for n in clear], [min(near[n]) for n in clear]

    def draw() -> None:
        logits, rows, tokens = case()
        settings = torch.from_numpy(sampling_settings(rows))
        bench.compare_exactly(bench.actual({"logits": logits, "settings": settings}), tokens, "tokens")

    def sample() -> None:
        logits, rows, tokens = case()
        bench.compare_exactly(bench.actual({"logits": logits, "rows": rows}), tokens, "tokens")

    def score() -> None:
        logits, _, tokens = case()
        call = {"logits": logits, "tokens": tokens, "count": _SCORED}
        actual, expected = bench.actual(call), bench.expected(call)
        bench.compare_exactly(actual.top_tokens, expected.top_tokens, "best tokens")
        own, wanted = (torch.tensor(np.column_stack([one.chosen, one.top])) for one in (actual, expected))
        bench.compare([own], [wanted], rounding_of())

    for probe in draw, sample, score:
        bench.check(probe.__name__, f"logits=[*, {vocab}] in float32", probe)


def _tokens_near(bench: Bench, logits: Tensor, how: Sampling) -> set[int]:
    top_ps = {how.top_p - _MARGIN, how.top_p + _MARGIN} if how.top_p < 1 else {1.0}
    corners = itertools.product(top_ps, (how.draw - _MARGIN, how.draw + _MARGIN))
    rows = [how._replace(top_p=top_p, draw=draw) for top_p, draw in corners]
    return set(bench.reference.sample(logits.expand(len(rows), -1), rows))
