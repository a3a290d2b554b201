"""Each library's routing, in float32 torch on the router's device.

B sequences of N tokens, or T tokens in all; width D; E experts with S slots each; k choices a token.
"""

from collections.abc import Callable, Mapping

import torch

from expertd.layers.gates import soft, sparse
from expertd.layers.gates.maths import GateWeights
from expertd.layers.kinds import Kind
from expertd.layers.layer import Gate, LayerRequest, Routed
from expertd_kernels import Host

_GATES: dict[Kind, Callable[[GateWeights, LayerRequest], Routed[torch.Tensor]]] = {
    Kind.SOFT: soft.soft_moe,
    Kind.DYNAMIC_SOFT: soft.dynamic_soft_moe,
    Kind.VMOE: soft.v_moe,
    Kind.ST: sparse.st_moe,
    Kind.ST_BLOCK: sparse.st_block,
    Kind.TUTEL: sparse.tutel,
    Kind.SCATTER: sparse.scatter,
}


def make_gate(kind: Kind, tensors: Mapping[str, Host], device: str) -> Gate:
    weights = GateWeights(
        {role: torch.tensor(values, device=device) for role, values in tensors.items()}, device
    )

    def gate(request: LayerRequest) -> Routed:
        torch.set_flush_denormal(True)  # for this thread. A sharp softmax is full of them, and they are slow.
        # `y` is a slice of a shared call's result. It is copied, as alignment can change torch's last bits.
        x, ids, scores, finish, kept = _GATES[kind](weights, request)
        return Routed(x, ids, scores, lambda y: finish(torch.as_tensor(y).clone()), kept)

    return gate
