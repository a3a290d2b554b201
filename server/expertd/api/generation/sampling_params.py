"""Sampling params: their ranges, and the model's defaults."""

import json
import logging
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

log = logging.getLogger("expertd.api")

Temperature = Annotated[float, Field(ge=0, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Repetition = Annotated[float, Field(ge=0.01, le=100)]


class SamplingParams(BaseModel):
    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    top_k: TopK = 0
    min_p: Probability = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Repetition = 1.0

    def given(self) -> dict[str, float]:
        return {
            name: getattr(self, name) for name in SamplingParams.model_fields if name in self.model_fields_set
        }


def defaults_of(generation_config: bytes | None) -> dict[str, float]:
    """Returns every param. The router has already refused a file that is not a JSON object."""
    config = json.loads(generation_config or "{}")
    defaults = SamplingParams().model_dump()
    for name in defaults:
        if config.get(name) is not None:
            try:
                defaults |= SamplingParams.model_validate({name: config[name]}).given()
            except ValidationError:
                log.warning("%s in generation_config.json is out of range, and is not used", name)
    return defaults
