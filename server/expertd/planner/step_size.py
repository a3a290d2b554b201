"""Chooses the most tokens in a step. Offloaded experts are read or copied again for each chunk."""

import contextlib
from collections.abc import Callable

from expertd.config.groups import DispatchConfig
from expertd.models.source import ModelSource
from expertd.planner.plan import MemoryPlan, is_short
from expertd.planner.requirements import Requirements, requirements_of
from expertd.runtime.errors import ExpertdError

_KEPT = 0.9  # of each process's experts, and of the context, after the scratch of a larger step


def plan_steps(
    source: ModelSource, config: DispatchConfig, make_plan: Callable[[Requirements], MemoryPlan]
) -> tuple[Requirements, MemoryPlan]:
    """The requirements have the size that was chosen, as `max_batch_tokens`."""
    model = requirements_of(source, config.max_batch_tokens)
    plan = make_plan(model)
    offloads = any(is_short(model, one) for one in plan.budgets)
    tokens = config.largest_batch_tokens
    while plan.kv and offloads and tokens > config.max_batch_tokens:
        larger = requirements_of(source, tokens)
        with contextlib.suppress(ExpertdError):  # It does not fit.
            if _costs_little(candidate := make_plan(larger), plan):
                return larger, candidate
        tokens //= 2
    return model, plan


def _costs_little(larger: MemoryPlan, usual: MemoryPlan) -> bool:
    assert larger.kv and usual.kv
    budgets = zip(larger.budgets, usual.budgets, strict=True)
    keeps_experts = all(new.experts >= _KEPT * old.experts for new, old in budgets)
    return keeps_experts and larger.kv.max_model_len >= _KEPT * usual.kv.max_model_len
