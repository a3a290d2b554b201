"""The link to a worker inside the router's process."""

from expertd.links.base import DeviceRows, Executor
from expertd.links.frames import narrowed, terms_of
from expertd_kernels import Host, Share, WeightedShare
from expertd_kernels.fixed_point import fixed_point_for
from expertd_kernels.native import native


class LocalLink:
    """Computes in `collect`, by when the other workers have their rows."""

    kind, on_host, deferred = "local", False, False

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        if cpu := native(executor.kernels):
            cpu.keep_cores()
        self._fixed = fixed_point_for(executor.kernels)
        self._posted: list[tuple[int, WeightedShare, bool]] = []

    def post(self, layer: int, share: WeightedShare, narrow: bool) -> None:
        self._posted = [(layer, share, narrow)]

    def collect(self) -> Host | DeviceRows:
        """On a CPU it rounds as any link does, so that the bits are the same."""
        (layer, share, narrow), kernels = self._posted.pop(), self.executor.kernels
        x = share.x
        if narrow and kernels.host_weights:
            x = kernels.upload(narrowed(self._fixed, kernels.download(x)))
        y = self.executor.compute(layer, Share(x, share.pairs))
        if kernels.host_weights:
            return terms_of(self._fixed, kernels.download(y), share)
        return DeviceRows(y, share.tokens, share.weights)

    def abort(self) -> None:
        """Nothing ever waits on this link."""
