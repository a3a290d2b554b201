"""Decides whether a checkpoint's MTP head is loaded. It gets only memory that the model can spare."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from expertd.config.commands import RouterConfig, ServeConfig
from expertd.config.values import AutoChoice
from expertd.models.source import ModelSource
from expertd.planner.plan import MemoryPlan, is_short
from expertd.planner.requirements import Requirements, requirements_of
from expertd.planner.step_size import plan_steps
from expertd.runtime.errors import ExpertdError

MakePlan = Callable[[Requirements], MemoryPlan]


class PlannedModel(NamedTuple):
    source: ModelSource  # with the MTP head, if that is to be loaded
    requirements: Requirements
    plan: MemoryPlan
    mtp_refusal: str = ""  # why a head that the checkpoint has is left out


def plan_model(
    source: ModelSource, config: ServeConfig | RouterConfig, make_plan: MakePlan, routers: Sequence[str]
) -> PlannedModel:
    """`routers` has the devices of all that are known to share the workers, which must decide alike."""
    usual = PlannedModel(source, *plan_steps(source, config, make_plan))
    try:
        if config.speculate is AutoChoice.OFF or not (with_head := source.with_mtp_head()):
            return usual
        # Between GPUs, a decode step sends a frame for every layer of experts, whether or not it drafts.
        if set(routers) != {"cpu"} or config.kernels == "triton":
            raise ExpertdError("only routers with the CPU kernels can run it")
        return _plan_with_head(with_head, usual, make_plan)
    except ExpertdError as error:
        return usual._replace(mtp_refusal=f"The MTP head is left out: {error}.")


def _plan_with_head(source: ModelSource, usual: PlannedModel, make_plan: MakePlan) -> PlannedModel:
    model = requirements_of(source, usual.requirements.max_batch_tokens)
    plan = make_plan(model)
    assert plan.kv and usual.plan.kv
    if any(is_short(model, one) for one in plan.budgets):
        raise ExpertdError("there is no room for all the experts with it")
    if plan.kv.max_model_len < usual.plan.kv.max_model_len:
        raise ExpertdError(
            f"it would shorten the context; --max-model-len {plan.kv.max_model_len} makes room for it"
        )
    return PlannedModel(source, model, plan)
