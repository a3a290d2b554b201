"""The link between two GPUs.

Headers and pairs travel between the hosts over gloo, since both ends need them there. Rows follow from GPU to
GPU over NCCL. So a peer's death is seen on the host, in the wait for a header.
"""

from typing import Any, cast

import torch

from expertd.links.base import HEADER_BYTES, Endpoint, Executor, Header, LinkError
from expertd.links.process_groups import ROUTER, WORKER, GlooPair, NcclPair
from expertd.links.store import RendezvousStore
from expertd_kernels import AnyShare, Array, Share


class _NcclEnd:
    def __init__(self, store: RendezvousStore, rank: int, host: str, device: str) -> None:
        self.control = GlooPair(store, rank, host)
        store.on_close(self.control.abort)
        self.rows = NcclPair(store, rank, host, device)
        store.on_close(self.rows.abort)
        self.rows.connect(rank)

    def send_header(self, header: Header) -> Any:
        return self.control.send(torch.frombuffer(bytearray(header.pack()), dtype=torch.uint8))

    def receive_header(self) -> bytes:
        data = torch.zeros(HEADER_BYTES, dtype=torch.uint8)
        self.control.finish([self.control.receive(data)])
        return data.numpy().tobytes()

    def send_rows(self, rows: Array) -> Any:
        return self.rows.send(cast(torch.Tensor, rows).contiguous())

    def receive_rows(self, count: int, width: int) -> torch.Tensor:
        rows = torch.empty(count, width, dtype=torch.float32, device=self.rows.device)
        self.rows.finish([self.rows.receive(rows)])
        return rows


class NcclLink:
    kind, on_host, deferred = "nccl", False, True

    def __init__(self, store: RendezvousStore, epoch: int, endpoint: Endpoint, host: str) -> None:
        self._kernels, self._shapes = endpoint.kernels, endpoint.shapes
        self._header = Header.before_first(epoch)
        self._control_sends: list[Any] = []
        self._row_sends: list[Any] = []
        try:
            self._end = _NcclEnd(store, ROUTER, host, endpoint.kernels.device)
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def post(self, layer: int, share: AnyShare) -> None:
        end = self._end
        self._header = self._header.next(layer, share)
        pairs = torch.from_numpy(self._kernels.download(share.pairs))
        try:
            self._control_sends = [end.send_header(self._header), end.control.send(pairs)]
            self._row_sends = [end.send_rows(share.x)]
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def collect(self) -> Array:
        end, header = self._end, self._header
        try:
            header.check_reply(end.receive_header())
            end.control.finish(self._control_sends)
            end.rows.finish(self._row_sends)
            return end.receive_rows(header.pairs, self._shapes[header.layer].output_size)
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def abort(self) -> None:
        self._end.control.abort()
        self._end.rows.abort()


def serve(store: RendezvousStore, epoch: int, executor: Executor, host: str) -> None:
    """Runs the worker's end. It ends by raising."""
    end = _NcclEnd(store, WORKER, host, executor.kernels.device)
    header = Header.before_first(epoch)
    while True:
        header = header.read_next(end.receive_header(), executor.shapes)
        pairs = torch.empty(2, header.pairs, dtype=torch.int32)
        end.control.finish([end.control.receive(pairs)])
        x = end.receive_rows(header.rows, executor.shapes[header.layer].hidden_size)
        y = executor.compute(header.layer, Share(x, pairs.numpy()))
        sent_header, sent_rows = end.send_header(header), end.send_rows(y)
        end.control.finish([sent_header])
        end.rows.finish([sent_rows])
