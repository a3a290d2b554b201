"""Speculation that does not depend on time: a fixed policy, and a drafter that knows the answers."""

import random

from expertd.router.speculation.draft_policy import DraftPolicy
from expertd.router.speculation.drafter import Draft, Drafter
from expertd.router.speculation.speculator import Speculator


class WholeDrafts(DraftPolicy):
    def lengths(self, chances, rows):
        lengths = []
        for own in chances:
            lengths.append(min(len(own), rows - sum(lengths)))
        return lengths


class Foresight(Drafter):
    """Drafts each request's known answer, with some tokens wrong, and goes on past its end."""

    def __init__(self, requests, answers, errors=0.2, wrong=77):
        self._answers = {
            id(request): [*request.prompt, *request.generated, *(one.token or 0 for one in outputs)]
            for request, outputs in zip(requests, answers, strict=True)
        }
        self._errors, self._wrong, self._chance = errors, wrong, random.Random(0)

    def propose(self, sequence, most):
        known = self._answers.get(id(sequence.request), [])[len(sequence.tokens) :] + [self._wrong] * most
        tokens = [self._wrong if self._chance.random() < self._errors else one for one in known[:most]]
        return Draft(tokens, [0.5] * most)


def speculating(engine, drafter, policy=None, mtp=None):
    engine._speculation = Speculator(drafter, policy or WholeDrafts(), engine.scheduler.state, mtp)
    return engine
