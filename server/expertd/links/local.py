"""The link to a worker inside the router's process."""

from expertd.links.base import Executor
from expertd_kernels import AnyShare, Array


class LocalLink:
    """Computes in `collect`, by when the other workers have their rows."""

    kind, on_host, deferred = "local", False, False

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._posted: list[tuple[int, AnyShare]] = []

    def post(self, layer: int, share: AnyShare) -> None:
        self._posted = [(layer, share)]

    def collect(self) -> Array:
        return self.executor.compute(*self._posted.pop())

    def abort(self) -> None:
        """Nothing ever waits on this link."""
