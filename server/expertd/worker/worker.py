"""What a worker does, whether it has its own process or shares the router's."""

import threading
from collections.abc import Sequence

import numpy as np

from expertd.models.checkpoint import Checkpoint
from expertd.models.experts import ExpertId, ExpertLayer
from expertd.stats import WorkerStats
from expertd.worker.store import ExpertStore
from expertd_kernels import Array, Host, Kernels, Share


class Worker:
    def __init__(self, checkpoint: Checkpoint, layers: Sequence[ExpertLayer], kernels: Kernels) -> None:
        self.kernels = kernels
        self.shapes = [layer.shape for layer in layers]
        self._store = ExpertStore(checkpoint, layers, kernels)
        self._busy = threading.Lock()  # no slot changes under a running kernel
        self._rows = self._hits = self._misses = 0
        self._tallied = False

    def compute(self, layer: int, share: Share, out: Host | None = None) -> Array:
        with self._busy:
            if not isinstance(share.pairs, np.ndarray) and self._store.complete:
                self._tallied = True  # the device counts this call, and the host never waits to see it
                return self.kernels.experts(share, self._store.tables[layer], out)
            share = Share(share.x, self.kernels.download(share.pairs))
            needed = self._checked([(layer, expert) for expert in set(share.pairs[1].tolist()) - {-1}])
            missing = [key for key in needed if key not in self._store.slots]
            for key in missing:
                self._store.load(key)
            y = self.kernels.experts(share, self._store.tables[layer], out)
            self._rows += len(y)
            self._hits += len(needed) - len(missing)
            self._misses += len(missing)
        return y

    def load(self, experts: Sequence[ExpertId]) -> None:
        """Holds these and no others. Calls go on meanwhile."""
        wanted = set(self._checked(experts))
        with self._busy:
            for key in self._store.slots.keys() - wanted:
                self._store.drop(key)
        for key in experts:
            with self._busy:
                if key not in self._store.slots:
                    self._store.load(key)

    def stats(self) -> WorkerStats:
        """Takes no lock, since it is the heartbeat."""
        calls = pairs = 0
        if self._tallied:
            calls, pairs = np.concatenate([table.tally() for table in self._store.tables]).sum(0).tolist()
        return WorkerStats(
            resident_experts=len(self._store.slots),
            resident_bytes=self._store.resident_bytes,
            rows=self._rows + pairs,
            hits=self._hits + calls,
            misses=self._misses,
        )

    def _checked(self, experts: Sequence[ExpertId]) -> Sequence[ExpertId]:
        for layer, expert in experts:
            if not (0 <= layer < len(self.shapes) and 0 <= expert < self.shapes[layer].experts):
                raise ValueError(f"there is no expert {expert} in layer {layer}")
        return experts
