"""Streams experts from whichever of a worker's routers will send them."""

import logging
import time
import zlib
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import grpc

from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import describe_error, open_channel
from expertd.runtime.addresses import Address
from expertd.runtime.errors import ExpertdError
from expertd.weights.experts import ExpertId
from expertd_protos import model_pb2, router_pb2, router_pb2_grpc, worker_pb2

log = logging.getLogger("expertd.worker")
_RETRY_SECONDS = 0.25
_MAX_FAILURES = 3  # in a row, of a router that answers
_LOST = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED


class CheckedPiece(NamedTuple):
    key: ExpertId
    offset: int  # in the expert
    data: bytes
    checksum: int  # of the expert up to this piece's end


class _BadTransfer(Exception):
    pass


class Fetcher:
    """It stays with one router until that fails. One thread uses it at a time."""

    def __init__(
        self,
        routers: Sequence[Address],
        auth: ClusterAuth,
        identity: model_pb2.Identity,
        sizes: Mapping[ExpertId, int],
    ) -> None:
        self.waits = 0  # for a router to come back, which is no stall of this worker's
        self._routers, self._auth, self._identity, self._sizes = deque(routers), auth, identity, sizes
        self._channel = open_channel(routers[0], auth)
        self._failures = Counter[Address]()
        self._problems: dict[Address, str] = {}  # as last logged

    def pieces(self, keys: Sequence[ExpertId]) -> Iterator[CheckedPiece]:
        """Gives each expert's in order, checked. One whose transfer fails starts again at offset 0.

        It waits for lost routers without limit, and raises once every router keeps failing in another way.
        """
        left = deque(keys)
        while left:
            try:
                yield from self._transfer(left)
            except (grpc.RpcError, _BadTransfer) as error:
                self._note_failure(error)
                self._turn_to_next_router()

    def _transfer(self, left: deque[ExpertId]) -> Iterator[CheckedPiece]:
        """Takes each expert off the queue once it is whole."""
        experts = [worker_pb2.ExpertId(layer=layer, expert=expert) for layer, expert in left]
        router = self._auth.sign(router_pb2_grpc.RouterStub(self._channel))
        stream = router.FetchExperts(router_pb2.FetchExpertsRequest(identity=self._identity, experts=experts))
        try:
            while left:
                key, offset, checksum = left[0], 0, 0
                while offset < self._sizes[key]:
                    if (piece := next(stream, None)) is None:
                        raise _BadTransfer("it sent too few bytes")
                    data = piece.data
                    checksum = zlib.crc32(data, checksum)
                    if checksum != piece.checksum or not 0 < len(data) <= self._sizes[key] - offset:
                        raise _BadTransfer("expert {1} of layer {0} arrived damaged".format(*key))
                    yield CheckedPiece(key, offset, data, checksum)
                    offset += len(data)
                left.popleft()
                self._failures.clear()
                self._problems.clear()
        finally:
            stream.cancel()

    def _note_failure(self, error: Exception) -> None:
        router = self._routers[0]
        problem = f"cannot fetch experts from {router}: {describe_error(error)}"
        if isinstance(error, grpc.RpcError) and error.code() in _LOST:
            del self._failures[router]
        else:
            self._failures[router] += 1
        if all(self._failures[one] >= _MAX_FAILURES for one in self._routers):
            raise ExpertdError(problem) from error
        if not self._failures:
            self.waits += 1
        if problem != self._problems.get(router):
            log.warning("%s; trying again", problem)
        self._problems[router] = problem

    def _turn_to_next_router(self) -> None:
        """On a new channel, so that its name is resolved afresh."""
        self._channel.close()
        time.sleep(_RETRY_SECONDS / len(self._routers))
        self._routers.rotate(-1)
        self._channel = open_channel(self._routers[0], self._auth)
