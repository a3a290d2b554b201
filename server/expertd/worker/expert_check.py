"""Checks a GPU worker's kernels on the checkpoint's own experts, before its slots take their memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from expertd.hardware.kernel_check import checking
from expertd.weights.checkpoint import Checkpoint
from expertd.weights.experts import ExpertLayer
from expertd.worker.fetching.supply import ExpertSupply

if TYPE_CHECKING:
    from expertd_kernels.self_check import Bench

_TOP_K = 8  # A worker learns the model's own only with its first step.


def check_layers(
    bench: "Bench",
    checkpoint: Checkpoint,
    layers: Sequence[ExpertLayer],
    expert_memory: int | None,
    supply: ExpertSupply,
) -> None:
    """It takes one layer of each kind: its last expert, and its first if there is room for two."""
    from expertd_kernels.self_check import check_experts

    kinds = {(layer.shape, *layer.encodings, *layer.experts[0].parts): n for n, layer in enumerate(layers)}
    with checking(bench):
        for number in kinds.values():
            layer = layers[number]
            last = len(layer.experts) - 1
            ids = {last} if expert_memory and expert_memory < 2 * layer.experts[0].nbytes else {0, last}
            with supply.holding((number, id) for id in ids):
                experts = {id: layer.experts[id].bind(checkpoint.read, checkpoint.read) for id in ids}
            check_experts(bench, layer.shape, experts, min(_TOP_K, len(layer.experts)))
