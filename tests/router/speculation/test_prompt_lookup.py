from hypothesis import given
from hypothesis import strategies as st

from expertd.router.engine.sequence import EngineRequest, Sequence
from expertd.router.speculation.prompt_lookup import PromptLookup, _Match


def drafted(tokens, most=4):
    return PromptLookup().propose(Sequence(EngineRequest(tokens, 99)), most).tokens


def test_the_longest_match_wins_and_then_the_latest():
    assert drafted([1, 2, 3, 10, 11, 9, 2, 3, 20, 1, 2, 3], 2) == [10, 11]
    assert drafted([2, 3, 10, 11, 2, 3, 20, 21, 2, 3], 2) == [20, 21]


def test_one_token_is_no_match():
    assert drafted([1]) == drafted([1, 2, 3]) == drafted([1, 2, 3, 2]) == []


def test_a_cycle_goes_on():
    assert drafted([9, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_the_search_finds_what_a_plain_one_does(tokens):
    matches = [
        (length, source)
        for source in range(len(tokens))
        for length in range(1, source + 1)
        if tokens[source - length : source] == tokens[-length:]
    ]
    match = _Match()
    match.update(tokens)
    assert (match.length, match.source) == max(matches, default=(0, 0))


def test_a_copy_is_followed_without_a_search_and_found_again_after_an_edit(monkeypatch):
    searches, search = [], _Match._search
    monkeypatch.setattr(_Match, "_search", lambda match: searches.append(match) or search(match))
    lookup, sequence = PromptLookup(), Sequence(EngineRequest([*range(100_000), *range(500, 510)], 999))
    for start in range(510, 600, 3):
        assert lookup.propose(sequence, 3).tokens == [start, start + 1, start + 2]
        sequence.tokens += range(start, start + 3)
    assert len(searches) == 1
    sequence.tokens += [7, 601]
    assert lookup.propose(sequence, 2).tokens == [602, 603]


def test_a_token_that_was_replaced_is_doubted_when_it_comes_again():
    text = [*range(10, 22), 5, *range(30, 42), 5, 50]
    lookup, sequence = PromptLookup(), Sequence(EngineRequest([*text, *text[:10]], 99))
    lookup.propose(sequence, 4)
    sequence.tokens += [20, 21, 6, *range(30, 41)]
    tokens, (before, replaced, after) = lookup.propose(sequence, 3)
    assert tokens == [41, 5, 50] and replaced < min(before, after)
