"""The calls by which a worker times its kernels."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from expertd.rpc.stats import MEASURED_EXPERTS, MEASURED_ROWS
from expertd.weights.experts import ExpertId
from expertd_kernels import ExpertTable, Kernels, Share


def sample_of(keys: Iterable[ExpertId], count: int) -> list[ExpertId]:
    """Up to `count`, with no more from a layer than one call takes."""
    layers = itertools.groupby(sorted(keys), lambda key: key[0])
    calls = (itertools.islice(group, MEASURED_EXPERTS) for _, group in layers)
    return list(itertools.islice(itertools.chain.from_iterable(calls), count))


def calls_on(keys: Sequence[ExpertId]) -> Iterator[tuple[int, list[int]]]:
    """A layer and its experts, in turn and for ever, so that a processor's cache does not flatter."""
    layers = defaultdict(list)
    for layer, expert in keys:
        layers[layer].append(expert)
    return itertools.cycle(layers.items())


def run_call(kernels: Kernels, table: ExpertTable, experts: list[int]) -> None:
    """Returns when the device has finished."""
    x = kernels.zeros(MEASURED_ROWS, table.shape.hidden_size)
    pairs = np.array([list(range(MEASURED_ROWS)) * len(experts), np.repeat(experts, MEASURED_ROWS)], np.int32)
    kernels.download(kernels.experts(Share(x, pairs), table)[:1])
