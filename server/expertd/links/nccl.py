"""The nccl link, and the gloo link to a worker that takes no parcels.

Headers and pairs travel between the hosts over gloo, since both ends need them there. Rows follow over the
same group, or from GPU to GPU over NCCL. So a peer's death is seen on the host, in the wait for a header.
"""

from datetime import timedelta
from typing import Any

import torch

from expertd.links.base import HEADER_BYTES, Endpoint, Executor, Header, LinkError
from expertd.links.groups import ROUTER, WORKER, GlooPair, NcclPair, Pair
from expertd.links.store import RendezvousStore
from expertd_kernels import Array, Kernels, Share

# gloo never wakes one who waits for a message that is under way. A reply's rows follow its header at once, so
# they can have a deadline: this long, and their time on a very slow network.
ROWS_SECONDS, SLOWEST_BYTES_A_SECOND = 10.0, 1e6


class _End:
    def __init__(self, store: RendezvousStore, rank: int, kind: str, host: str, kernels: Kernels) -> None:
        self._kernels, self._rank = kernels, rank
        self.control = GlooPair(store, rank, host)
        self.rows: Pair = self.control
        store.on_close(self.control.abort)
        if kind == "nccl":
            self.rows = NcclPair(store, rank, host, kernels.device)
            store.on_close(self.rows.abort)
            self.rows.connect(rank)

    def send_header(self, header: Header) -> Any:
        return self.control.send(torch.frombuffer(bytearray(header.pack()), dtype=torch.uint8))

    def receive_header(self) -> bytes:
        data = torch.zeros(HEADER_BYTES, dtype=torch.uint8)
        self.control.finish([self.control.receive(data)])
        return data.numpy().tobytes()

    def send_rows(self, rows: Array) -> Any:
        if self.rows is self.control:
            rows = torch.from_numpy(self._kernels.download(rows))
        return self.rows.send(rows.contiguous())

    def receive_rows(self, count: int, hidden_size: int) -> Array:
        rows = torch.empty(count, hidden_size, dtype=torch.float32, device=self.rows.device)
        transfer = self.rows.receive(rows)
        if self.rows is not self.control:
            self.rows.finish([transfer])
            return rows
        if self._rank == ROUTER:
            transfer.wait(timedelta(seconds=ROWS_SECONDS + rows.nbytes / SLOWEST_BYTES_A_SECOND))
        else:
            self.control.finish([transfer])
        return self._kernels.upload(rows.numpy())

    def abort(self) -> None:
        self.control.abort()
        if self.rows is not self.control:
            self.rows.abort()


class NcclLink:
    def __init__(self, store: RendezvousStore, epoch: int, endpoint: Endpoint, kind: str, host: str) -> None:
        self.kind, self.on_host, self.deferred = kind, kind == "gloo", kind == "nccl"
        self._kernels, self._shapes = endpoint.kernels, endpoint.shapes
        self._header = Header.before_first(epoch)
        self._control_sends: list[Any] = []
        self._row_sends: list[Any] = []
        try:
            self._end = _End(store, ROUTER, kind, host, endpoint.kernels)
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def post(self, layer: int, share: Share) -> None:
        end, self._header = self._end, self._header.next(layer, share)
        pairs = torch.from_numpy(self._kernels.download(share.pairs))
        try:
            self._control_sends = [
                end.send_header(self._header),
                end.control.send(pairs),
            ]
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
        self._end.abort()


def serve(store: RendezvousStore, epoch: int, executor: Executor, kind: str, host: str) -> None:
    """The worker's end. It ends by raising."""
    end = _End(store, WORKER, kind, host, executor.kernels)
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
