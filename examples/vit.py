"""A small ViT whose Soft MoE layers run on a server. It needs `pip install soft-moe-pytorch`.

python examples/vit.py save vit.pt
expertd serve vit.pt
python examples/vit.py compare vit.pt
"""

import argparse
from pathlib import Path

import torch
from soft_moe_pytorch import SoftMoE
from torch import Tensor, nn

from expertd_client import Client

SIDE, PATCH, WIDTH, CLASSES = 32, 4, 64, 10


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, 4, batch_first=True)
        self.moe = SoftMoE(WIDTH, num_slots=2, num_experts=8)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.moe(x)


class ViT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.positions = nn.Parameter(torch.randn((SIDE // PATCH) ** 2, WIDTH) / 50)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(images).flatten(2).mT + self.positions).mean(1))


def save(path: Path) -> None:
    """Stands in for training."""
    torch.manual_seed(0)
    torch.save(ViT().state_dict(), path)


@torch.no_grad()
def compare(path: Path, url: str | None) -> tuple[Tensor, Tensor]:
    """The logits of the local model, and then with its layers on the server."""
    model, images = ViT().eval(), torch.rand(2, 3, SIDE, SIDE)
    model.load_state_dict(torch.load(path))
    local = model(images)
    with Client(url) as client:
        return local, client.attach(model)(images)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["save", "compare"])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--url")
    arguments = parser.parse_args()
    if arguments.action == "save":
        save(arguments.checkpoint)
    else:
        local, remote = compare(arguments.checkpoint, arguments.url)
        print(f"classes {remote.argmax(1).tolist()}; the logits differ by {(local - remote).abs().max():.1e}")
