"""One MoE layer, from ids to combined output, beside the card's ceilings.

In bfloat16 it is also compared with transformers'. Quantised weights are compared with our own bfloat16.
"""

from functools import partial

import numpy as np
import torch
from timing import DEVICE, REHEARSAL, seconds
from transformers import MixtralConfig
from transformers.integrations.moe import grouped_mm_experts_forward
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from expertd_kernels import Activation, Encoding, Expert, ExpertShape, Format, Owners, Weight
from expertd_kernels.triton import TritonKernels
from tests.support.encodings import name_of, random_weight

# experts, top_k, width, inner
SHAPES = {
    "Granite 1B": (32, 8, 1024, 512),
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "Mixtral-8x7B": (8, 2, 4096, 14336),
}
TOKENS, SIDE = (1, 16, 256, 4096), 8192
QUANTISED_SHAPE = SHAPES["Qwen3-30B-A3B"]
ENCODINGS = [
    *map(Encoding, [Format.Q8_0, Format.Q6_K, Format.Q4_K, Format.Q4_0, Format.MXFP4_GGUF]),
    Encoding(Format.FLOAT8, (128, 128), Format.FLOAT32),
    Encoding(Format.NVFP4, (1, 16), Format.FLOAT8),
    Encoding(Format.UINT4, (1, 128), Format.FLOAT16, zeros=True),
]
if REHEARSAL:
    QUANTISED_SHAPE, ENCODINGS = (2, 1, 256, 256), ENCODINGS[2:3]
    SHAPES, TOKENS, SIDE = {"toy": (4, 2, 32, 16)}, (1, 16), 64


def ceilings() -> tuple[float, float]:
    """Bytes a second that a copy reads and writes, and operations a second in a large product."""
    source = torch.randn(8 * SIDE, SIDE, dtype=torch.bfloat16, device=DEVICE)
    target, a, b = torch.empty_like(source), source[:SIDE], source[-SIDE:]
    return 2 * source.nbytes / seconds(lambda: target.copy_(source)), 2 * SIDE**3 / seconds(lambda: a @ b.T)


def measure(name: str, bandwidth: float, speed: float) -> None:
    count, top_k, width, inner = SHAPES[name]
    config = MixtralConfig(num_local_experts=count, hidden_size=width, intermediate_size=inner)
    with torch.device(DEVICE):
        peer = MixtralExperts(config).bfloat16().requires_grad_(False)
    peer.gate_up_proj.normal_(std=width**-0.5)
    peer.down_proj.normal_(std=inner**-0.5)
    kernels, owners = TritonKernels(DEVICE), Owners(np.zeros(count, np.int32))
    table = kernels.expert_table(
        ExpertShape(count, width, inner, width, True, Activation.SILU), Format.BFLOAT16
    )
    for index in range(count):
        matrices = *peer.gate_up_proj[index].chunk(2), peer.down_proj[index]
        table.put(index, Expert(*(Weight(values, Format.BFLOAT16) for values in matrices)))

    def row(tokens: int) -> str:
        x = torch.randn(tokens, width, device=DEVICE)
        scores, ids = torch.randn(tokens, count, device=DEVICE).topk(top_k)
        weights = scores.softmax(1)
        own_ids, peer_x, peer_weights = ids.int(), x.bfloat16(), weights.bfloat16()

        def ours() -> torch.Tensor:
            (share,), slots = kernels.split(x, own_ids, owners, 1)
            return kernels.combine([kernels.experts(share, table)], slots, weights, width)

        def theirs() -> torch.Tensor:
            return grouped_mm_experts_forward(peer, peer_x, ids, peer_weights)

        torch.testing.assert_close(ours(), theirs().float(), rtol=0.03, atol=0.05)
        own, other, size = seconds(ours), seconds(theirs), 3 * width * inner
        read, operations = 2 * size * len(ids.unique()), 2 * size * ids.numel()
        times = f"{own * 1e6:.0f} | {other * 1e6:.0f} | {other / own:.2f}x"
        return (
            f"| {name} | {tokens} | {times} | {read / own / bandwidth:.0%} | {operations / own / speed:.0%} |"
        )

    for tokens in TOKENS:
        print(row(tokens), flush=True)


def measure_quantised(encoding: Encoding, bandwidth: float) -> None:
    """The experts share their values, but each has its own copy on the device."""
    count, top_k, width, inner = QUANTISED_SHAPE
    rng, sizes = np.random.default_rng(0), [(inner, width), (inner, width), (width, inner)]
    stored = [random_weight(rng, *size, encoding) for size in sizes]
    plain = [Weight(Format.BFLOAT16.narrow(np.ones(size, np.float32)), Format.BFLOAT16) for size in sizes]
    parts = [part for w in stored for part in (w.values, w.scaling and w.scaling.values, w.zeros)]
    expert_bytes = sum(part.nbytes for part in parts if part is not None)
    kernels, owners = TritonKernels(DEVICE), Owners(np.zeros(count, np.int32))
    shape, tables = ExpertShape(count, width, inner, width, True, Activation.SILU), []
    for weights in (stored, plain):
        tables.append(kernels.expert_table(shape, [weight.encoding for weight in weights]))
        for index in range(count):
            tables[-1].put(index, Expert(*weights))

    def row(tokens: int) -> str:
        x = torch.randn(tokens, width, device=DEVICE)
        scores, ids = torch.randn(tokens, count, device=DEVICE).topk(top_k)
        own_ids = ids.int()

        def layer(table) -> torch.Tensor:
            (share,), slots = kernels.split(x, own_ids, owners, 1)
            return kernels.combine([kernels.experts(share, table)], slots, scores, width)

        own, other = (seconds(partial(layer, table)) for table in tables)
        times = f"{own * 1e6:.0f} | {other * 1e6:.0f} | {other / own:.2f}x"
        read = expert_bytes * len(ids.unique())
        return f"| {name_of(encoding)} | {tokens} | {times} | {read / own / bandwidth:.0%} |"

    for tokens in TOKENS:
        print(row(tokens), flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    bandwidth, speed = ceilings()
    print(f"Ceilings: {bandwidth / 1e9:.0f} GB/s, {speed / 1e12:.0f} TFLOP/s\n")
    print(
        "| Shape | Tokens | expertd, µs | grouped_mm, µs | Speed-up | Of bandwidth | Of matmul |\n"
        + "|---" * 7
        + "|"
    )
    for name in SHAPES:
        measure(name, bandwidth, speed)
    print(
        "\n| Format | Tokens | Quantised, µs | bfloat16, µs | Speed-up | Of bandwidth |\n" + "|---" * 6 + "|"
    )
    for encoding in ENCODINGS:
        measure_quantised(encoding, bandwidth)
