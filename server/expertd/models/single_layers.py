"""A folder of single layers, as `expertd convert` writes it."""

import hashlib
import json
import math
from pathlib import Path

from expertd.layers.conversion import settled
from expertd.layers.layer import MoeLayer
from expertd.layers.settings import SettingOverrides
from expertd.models.source import LoadedModel, ModelSource, Scratch
from expertd.models.state import StateSizes
from expertd.weights.experts import WAVE_BYTES, ExpertLayer
from expertd_kernels import Kernels

# The most (row, expert) pairs in one call to the workers.
CALL_PAIRS = 4096


class LayersSource(ModelSource):
    def __init__(self, folder: Path, overrides: SettingOverrides) -> None:
        super().__init__(folder, has_weights=True)
        self._entries = settled(folder, overrides)
        self._experts = [entry.experts(self.checkpoint) for entry in self._entries]
        text = json.dumps([vars(entry) for entry in self._entries], sort_keys=True)
        self.settings_digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    def experts(self) -> list[ExpertLayer]:
        return self._experts

    def dense_bytes(self) -> dict[str, int]:
        names = (name for entry in self._entries for name in entry.router_names(self.checkpoint).values())
        return {name: 4 * math.prod(self.checkpoint.whole(name).shape) for name in names}

    def state_sizes(self) -> StateSizes:
        return StateSizes()

    def scratch(self, max_batch_tokens: int, max_sequences: int) -> Scratch:
        shapes = [layer.shape for layer in self._experts]
        rows = 4 * CALL_PAIRS * max(2 * shape.hidden_size + shape.output_size for shape in shapes)
        intermediate = 4 * CALL_PAIRS * max(shape.intermediate_size for shape in shapes)
        return Scratch(router=2 * rows, worker=rows + intermediate + WAVE_BYTES)

    def load(self, kernels: Kernels) -> LoadedModel:
        from expertd.layers.gates import make_gate  # it imports torch

        checkpoint, layers = self.checkpoint, []
        for index, (entry, experts) in enumerate(zip(self._entries, self._experts, strict=True)):
            names = entry.router_names(checkpoint)
            tensors = {role: checkpoint.read_floats(checkpoint.whole(name)) for role, name in names.items()}
            gate = make_gate(entry.kind, tensors, kernels.device)
            layers.append(MoeLayer(entry.name, entry.kind, entry.settings, index, experts.shape, gate))
        return LoadedModel(layers)
