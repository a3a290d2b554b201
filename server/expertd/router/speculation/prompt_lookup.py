"""Drafts what followed the longest earlier occurrence of a sequence's last tokens."""

from array import array
from weakref import WeakKeyDictionary

import numpy as np

from expertd.router.engine.sequence import Sequence
from expertd.router.speculation.drafter import Draft, Drafter

_SHORTEST, _LONGEST = 2, 32  # tokens in a match
_TRUSTED = 8  # a match of this length is a copy, which is followed with no search until an edit breaks it off
_LONGEST_EDIT = 8  # tokens, within which a copy is expected to go on
_CANDIDATES = 1024  # the latest occurrences, which bounds a search in repetitive text
# The confidence in the next token, from each length of the match on; and in a token that was edited before.
_CONFIDENCES = {0: 0.0, 2: 0.3, 3: 0.4, 4: 0.5, 6: 0.65, 8: 0.75, 12: 0.85, 20: 0.9, _LONGEST: 0.95}
_BY_LENGTH = [_CONFIDENCES[max(one for one in _CONFIDENCES if one <= n)] for n in range(_LONGEST + 1)]
_EDITED_CONFIDENCE = 0.45


class _Match:
    """A sequence's last `length` tokens also come before the position `source`, apart from an edit."""

    def __init__(self) -> None:
        self._tokens = array("i")
        self.source = self.length = 0
        self.edited: set[int] = set()  # the tokens at which copies were broken off
        self._edit_at, self._edit_source = -_LONGEST_EDIT, 0

    def update(self, tokens: list[int]) -> None:
        known = len(self._tokens)
        self._tokens.fromlist(tokens[known:])
        if self.length >= _TRUSTED and self._follow(tokens, known):
            return
        self.source, self.length = self._search()
        if self.length < _TRUSTED and 1 < len(tokens) - self._edit_at <= _LONGEST_EDIT:
            self._resume(tokens)

    def _follow(self, tokens: list[int], known: int) -> bool:
        for position in range(known, len(tokens)):
            if tokens[position] != tokens[self.source]:
                self._edit_at, self._edit_source = position, self.source
                self.edited.add(tokens[self.source])
                return False
            self.source += 1
            self.length += 1
        return True

    def _resume(self, tokens: list[int]) -> None:
        """Soon after an edit, one token is enough to find the copy again."""
        ahead = tokens[self._edit_source : min(self._edit_source + _LONGEST_EDIT, len(tokens) - 1)]
        if tokens[-1] in ahead:
            self.source, self.length = self._edit_source + ahead.index(tokens[-1]) + 1, _TRUSTED

    def _search(self) -> tuple[int, int]:
        """One vectorised pass, which needs no index of the prompt. The latest of equal matches wins."""
        tokens = np.frombuffer(self._tokens, np.int32)
        starts, length = (tokens[:-1] == self._tokens[-1]).nonzero()[0], 1
        if not len(starts):
            return 0, 0
        while length < min(_LONGEST, len(tokens)):
            before = starts[1:] - 1 if starts[0] == 0 else starts - 1
            longer = before[tokens[before] == self._tokens[-1 - length]]
            if not len(longer):
                break
            starts, length = longer[-_CANDIDATES:], length + 1
        return int(starts[-1]) + length, length


class PromptLookup(Drafter):
    def __init__(self) -> None:
        self._matches = WeakKeyDictionary[Sequence, _Match]()

    def propose(self, sequence: Sequence, most: int) -> Draft:
        if (match := self._matches.get(sequence)) is None:
            match = self._matches[sequence] = _Match()
        match.update(sequence.tokens)
        if match.length < _SHORTEST:
            return Draft([], [])
        following = sequence.tokens[match.source : match.source + most]  # at the end, it goes round again
        tokens = [following[n % len(following)] for n in range(most)]
        confidences = [
            _EDITED_CONFIDENCE if token in match.edited else _BY_LENGTH[min(length, _LONGEST)]
            for length, token in enumerate(tokens, match.length)
        ]
        return Draft(tokens, confidences)
