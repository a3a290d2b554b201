"""Tokens/s of transformers' `generate`, with random weights of a generated model's sizes."""

import sys
import time

import numpy as np
import torch
import transformers
from generated import MODELS, WORKLOADS, Generated, Workload, deepened
from timing import DEVICE, report
from true_width import EMBEDDING_SIZE

from expertd.models.gguf.architectures import config_of
from expertd.weights.gguf.container import read_headers

rng = np.random.default_rng(0)


class Arrivals(transformers.generation.BaseStreamer):
    """The times at which the host got the prompt, and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def build(generated: Generated, layers: int) -> transformers.PreTrainedModel:
    keys = config_of(deepened(read_headers(generated.path()), layers), generated.title)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**keys),
            dtype=torch.bfloat16,
            experts_implementation="grouped_mm",
        )
    model.eval().requires_grad_(False).get_input_embeddings().weight.normal_(std=EMBEDDING_SIZE)
    return model


def tokens_per_second(model: transformers.PreTrainedModel, workload: Workload) -> float:
    prompts, arrivals = (
        torch.tensor(workload.prompts(rng, model.config.vocab_size), device=DEVICE),
        Arrivals(),
    )
    model.generate(prompts, max_new_tokens=workload.steps + 1, do_sample=False, streamer=arrivals)
    began, first, *later = arrivals.times
    if not workload.steps:
        return workload.prompt / (first - began)
    return workload.streams * len(later) / (later[-1] - first)


if __name__ == "__main__":
    generated = MODELS[sys.argv[1]]
    layers = generated.layers_that_fit()
    model = build(generated, layers)
    for workload in WORKLOADS:
        tokens_per_second(model, workload._replace(steps=min(workload.steps, 2)))
        rate = tokens_per_second(model, workload._replace(steps=min(workload.steps, 16)))
        report(generated.row(layers, f"{workload.name}, tokens/s"), "transformers", f"{rate:,.0f}")
    print(f"{layers} layers")
