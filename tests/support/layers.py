"""The layers in tests/data/layers, and a way to run one in the test's own process."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from expertd.layers import conversion
from expertd.layers.folder import write_layers, write_manifest
from expertd.layers.reading.finding import find_layers
from expertd.layers.reading.ranks import Files
from expertd.layers.settings import SettingOverrides
from expertd.models.single_layers import LayersSource
from expertd.router.layer_batcher import LayerBatcher
from tests.support.engines import Loaded

DATA = Path(__file__).parent.parent / "data/layers"


class Case:
    def __init__(self, name):
        self.name, self.folder = name, DATA / name
        self.about = json.loads((self.folder / "case.json").read_text())
        self.files = [self.folder / file for file in self.about["checkpoint_files"]]
        self.settings = [f"{key}={value}" for key, value in self.about["settings"].items()]
        self.io = load_file(self.folder / "io.safetensors")
        self.extras = {key: self.io[key] for key in ("mask", "expert_idxs", "expert_p") if key in self.io}

    def state(self, rank=0):
        return torch.load(self.files[rank])

    def calls(self):
        """Each rank's input and output."""
        return [(x, self.io[key.replace("input", "output")]) for key, x in self.io.items() if "input" in key]


CASES = {folder.name: Case(folder.name) for folder in sorted(DATA.iterdir())}


def gather(folder):
    """All the cases as one converted folder, each layer under its case's name."""
    write_layers(folder, [(name, next(find_layers(Files.of(case.files)))[1]) for name, case in CASES.items()])
    given = SettingOverrides.parse(
        [f"{name}:{setting}" for name, case in CASES.items() for setting in case.settings], None
    )
    write_manifest(folder, conversion.settled(folder, given))
    return folder


class Local:
    """The layers of some files, on a worker in this process."""

    def __init__(self, files, *settings, preset=None, kernels=None, limits=None):
        source = LayersSource(conversion.cached(Files.of(files)), SettingOverrides.parse(settings, preset))
        parts = Loaded(source, kernels, limits=limits)
        (self.worker,) = parts.workers
        self.layers = {layer.name: layer for layer in parts.loaded.layers}
        self._batcher = LayerBatcher(parts.dispatcher, self._serve)

    def _serve(self):
        while not self._batcher.idle:
            self._batcher.step()

    def __call__(self, x, layer=None, seed=0, **extras):
        chosen = self.layers[layer] if layer else next(iter(self.layers.values()))
        tensors = {name: np.asarray(values) for name, values in {"input": x, **extras}.items()}
        return torch.tensor(self._batcher.infer(chosen, chosen.check(tensors, {"seed": seed})))


def distance(actual, expected):
    assert actual.shape == expected.shape
    return abs(actual - expected).max().item()


def tutel_formula(state, x, weigh, top_k=2):
    """With ReLU, and nothing dropped. `weigh` makes the weights of the best probabilities."""
    best = (x @ state["gates.0.wg.weight"].T).softmax(-1).topk(top_k)
    hidden = (
        torch.einsum("td,ehd->teh", x, state["experts.batched_fc1_w"]) + state["experts.batched_fc1_bias"]
    ).relu()
    each = (
        torch.einsum("teh,eho->teo", hidden, state["experts.batched_fc2_w"])
        + state["experts.batched_fc2_bias"]
    )
    return (each[torch.arange(len(x))[:, None], best.indices] * weigh(best.values)[..., None]).sum(1)
