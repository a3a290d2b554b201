"""One sequence's transformers cache, of whatever kind the model makes, and the pass that extends it."""

import copy
import inspect
from collections import UserDict
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from expertd.runtime.errors import ExpertdError


def tensors_in(state: Any) -> list[Tensor]:
    """All that an object holds, each once."""
    seen: set[int] = set()

    def walk(value: Any) -> Iterator[Tensor]:
        if id(value) in seen or callable(value):
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield value
            return
        if isinstance(value, dict | UserDict):
            parts = list(value.values())
        elif isinstance(value, list | tuple):
            parts = list(value)
        else:
            parts = list(getattr(value, "__dict__", {}).values())
        for part in parts:
            yield from walk(part)

    return list(walk(state))


class SequenceCache:
    """What the model keeps of one sequence's first `length` tokens."""

    def __init__(self) -> None:
        self.length = 0
        self.state: Any = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(self.state))

    @property
    def has_nan(self) -> bool:
        return any(tensor.isnan().any() for tensor in tensors_in(self.state))

    def copy(self) -> Self:
        """A window is a view of more tokens than it shows, and the copy leaves those out."""
        return copy.deepcopy(self, {id(tensor): tensor.clone() for tensor in tensors_in(self.state)})


class CachedForward:
    def __init__(self, model: Any, device: str) -> None:
        self._model, self._device = model, device
        parameters = inspect.signature(model.forward).parameters
        self._picks_rows = "logits_to_keep" in parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"

    @torch.no_grad()
    def __call__(self, tokens: Sequence[int], cache: SequenceCache, rows: int) -> Tensor:
        """Adds the tokens to `cache`, and gives the logits of the last `rows` of them."""
        output = self._model(
            input_ids=torch.tensor([tokens], device=self._device),
            position_ids=torch.arange(cache.length, cache.length + len(tokens), device=self._device)[None],
            use_cache=True,
            output_router_logits=False,
            **{self._cache_name: cache.state},
            **({"logits_to_keep": rows} if self._picks_rows else {}),
        )
        cache.state = getattr(output, self._cache_name, None)
        cache.length += len(tokens)
        if cache.state is None:
            raise ExpertdError("transformers keeps no cache for this model")
        logits: Tensor = output.logits[0, -rows:]
        return logits.float()
