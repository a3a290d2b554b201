"""One MoE layer, from ids to combined output, beside the least time that the card's limits allow.

A decode's layer is replayed in a graph, as it is served. In bfloat16 it is compared with transformers'.
"""

from typing import NamedTuple

import numpy as np
import torch
from timing import DEVICE, REHEARSAL, CardLimits, report, seconds
from transformers import MixtralConfig
from transformers.integrations.moe import grouped_mm_experts_forward
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from expertd_kernels import Activation, Encoding, Expert, ExpertShape, Format, Owners, Weight
from expertd_kernels.on_device import PairMask
from expertd_kernels.triton import TritonKernels
from tests.support import graphs
from tests.support.encodings import name_of, random_weight


class Case(NamedTuple):
    name: str
    experts: int
    top_k: int
    width: int
    inner: int
    tokens: tuple[int, ...]
    encoding: Encoding = Encoding(Format.BFLOAT16)


QWEN3 = Case("Qwen3-30B-A3B", 128, 8, 2048, 768, (1, 16, 2048))
FLOAT8, AWQ = (
    Encoding(Format.FLOAT8, (128, 128), Format.FLOAT32),
    Encoding(Format.UINT4, (1, 128), Format.FLOAT16, zeros=True),
)
CASES = [
    QWEN3,
    Case("Qwen3.5-35B-A3B", 256, 8, 2048, 512, (1,)),
    Case("Mixtral-8x7B", 8, 2, 4096, 14336, (1, 2048)),
    *(QWEN3._replace(tokens=(1, 2048), encoding=one) for one in (Encoding(Format.Q4_K), FLOAT8)),
    *(QWEN3._replace(tokens=(1,), encoding=one) for one in (Encoding(Format.MXFP4_GGUF), AWQ)),
]
MAX_DECODE, CALLS = 16, 16  # rows of a decode, and the calls in its graph
if REHEARSAL:
    CASES = [Case("Toy", 4, 2, 32, 16, (1, 3)), Case("Toy", 2, 1, 128, 128, (1,), FLOAT8)]
    MAX_DECODE, CALLS = 1, 2


class Layer:
    def __init__(self, case: Case) -> None:
        self.case, self.kernels = case, TritonKernels(DEVICE)
        self.peer = self._peer() if case.encoding.format is Format.BFLOAT16 else None
        shape = ExpertShape(case.experts, case.width, case.inner, case.width, True, Activation.SILU)
        self.table = self.kernels.expert_table(shape, [case.encoding] * 3)
        experts = self._experts()
        for index, expert in enumerate(experts):
            self.table.put(index, expert)
        self.table.flush()
        parts = [part for w in experts[0] for part in (w.values, w.scaling and w.scaling.values, w.zeros)]
        self.expert_bytes = sum(part.nbytes for part in parts if part is not None)

    def _peer(self) -> MixtralExperts:
        _, experts, _, width, inner, *_ = self.case
        with torch.device(DEVICE):
            peer = MixtralExperts(
                MixtralConfig(num_local_experts=experts, hidden_size=width, intermediate_size=inner)
            )
        peer.bfloat16().requires_grad_(False).gate_up_proj.normal_(std=width**-0.5)
        peer.down_proj.normal_(std=inner**-0.5)
        return peer

    def _experts(self) -> list[Expert]:
        """Quantised ones share their values, but each gets its own copy on the device."""
        if self.peer:
            matrices = zip(*self.peer.gate_up_proj.chunk(2, 1), self.peer.down_proj, strict=True)
            return [Expert(*(Weight(values, Format.BFLOAT16) for values in own)) for own in matrices]
        case, rng = self.case, np.random.default_rng(0)
        sizes = (case.inner, case.width), (case.inner, case.width), (case.width, case.inner)
        return [Expert(*(random_weight(rng, *size, case.encoding) for size in sizes))] * case.experts

    def decode(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, float]:
        """Each call in the graph takes other experts, so that none finds its weights in the L2 cache."""
        kernels, (_, experts, top_k, *_) = self.kernels, self.case
        mask = PairMask(kernels.upload(np.ones(experts, np.int32)), kernels.upload(np.int32([len(x)])))
        shifted = [(ids + call * top_k) % experts for call in range(CALLS)]

        def calls() -> list[torch.Tensor]:
            outputs = (kernels.owned_experts(x, own, mask, self.table) for own in shifted)
            return [kernels.sum_experts(own, weights, None) for own in outputs]

        calls()
        graph = kernels.new_graph()
        with graph.capturing():
            first, *_ = calls()
        return first, seconds(graph.replay) / CALLS

    def prefill(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, float]:
        kernels, owners = self.kernels, Owners(np.zeros(self.case.experts, np.int32))

        def call() -> torch.Tensor:
            (share,), slots = kernels.split(x, ids, owners, 1)
            return kernels.combine([kernels.experts(share, self.table)], slots, weights, self.case.width)

        return call(), seconds(call)


def measure(layer: Layer, tokens: int, card: CardLimits) -> None:
    case = layer.case
    x, scores = (torch.randn(tokens, size, device=DEVICE) for size in (case.width, case.experts))
    scores[0, : case.top_k] += 100  # which makes a single token's calls share no expert
    ids, weights = scores.topk(case.top_k).indices, torch.rand(tokens, case.top_k, device=DEVICE).softmax(1)
    y, own = (layer.decode if tokens <= MAX_DECODE else layer.prefill)(x, ids.int(), weights)

    row = f"{case.name}'s experts, {name_of(case.encoding)}: µs for a batch of {tokens:,}"
    if layer.peer:
        arguments = layer.peer, x.bfloat16(), ids, weights.bfloat16()
        torch.testing.assert_close(y, grouped_mm_experts_forward(*arguments).float(), rtol=0.03, atol=0.05)
        report(row, "transformers", f"{seconds(lambda: grouped_mm_experts_forward(*arguments)) * 1e6:,.0f}")
    read = layer.expert_bytes * len(ids.unique())
    least = card.least_seconds(read, 6 * case.width * case.inner * ids.numel())
    bound = "bandwidth" if least == read / card.bandwidth else "the bfloat16 product's rate"
    report(row, "expertd", f"{own * 1e6:,.0f}, {least / own:.0%} of {bound}")
    report(row, "The card's limit", f"{least * 1e6:,.0f}")


if __name__ == "__main__":
    if REHEARSAL:
        graphs.install()
    torch.manual_seed(0)
    card = CardLimits.measure()
    report("A copy on the card, read and written, GB/s", "The card's limit", f"{card.bandwidth / 1e9:,.0f}")
    report("A large bfloat16 product, TFLOP/s", "The card's limit", f"{card.speed / 1e12:,.0f}")
    for case in CASES:
        layer = Layer(case)
        for tokens in case.tokens:
            measure(layer, tokens, card)
    print(f"{len(CASES)} shapes and formats")
