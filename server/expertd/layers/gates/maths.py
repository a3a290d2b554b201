"""Weights and arithmetic that several gates share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from expertd_kernels import Host


@dataclass(frozen=True)
class GateWeights:
    tensors: dict[str, Tensor]
    device: str

    def __getitem__(self, role: str) -> Tensor:
        return self.tensors[role]

    def __contains__(self, role: str) -> bool:
        return role in self.tensors

    def upload(self, values: Host) -> Tensor:
        return torch.tensor(values, device=self.device)

    def norm(self, role: str, x: Tensor) -> Tensor:
        """A layer norm if it has a `beta`, and otherwise an RMS norm."""
        gamma = self[f"{role}.gamma"]
        if f"{role}.beta" in self:
            return functional.layer_norm(x, gamma.shape, gamma, self[f"{role}.beta"], 1e-5)
        return functional.normalize(x, dim=-1) * (gamma * math.sqrt(len(gamma)))


def places_in_queue(ids: Tensor, experts: int) -> Tensor:
    """For `ids[B, N, k]`: how many requests of its sequence reach that expert before each.

    All first choices come first, in the order of the tokens, and then all second ones. Id -1 asks nothing.
    """
    batch, tokens, choices = ids.shape
    queues = (ids + 1 + torch.arange(batch, device=ids.device).view(-1, 1, 1) * (experts + 1)).mT.flatten()
    ordered, order = queues.sort(stable=True)
    places = torch.arange(len(order), device=ids.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(places).scatter_(0, order, places).view(batch, choices, tokens).mT
