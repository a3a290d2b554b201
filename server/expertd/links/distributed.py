"""The link over torch.distributed.

Headers and pairs travel between the hosts, where both ends need them. Rows travel by `Ends.rows`, which
is the only part that another backend replaces.
"""

from typing import Any

import numpy as np
import torch

from expertd.links.base import HEADER_BYTES, Computer, Header, LinkError, Side
from expertd.links.groups import ROUTER, WORKER, GlooPair
from expertd.links.mailbox import Mailbox
from expertd_kernels import Array, Kernels, Share


class _End:
    def __init__(self, mailbox: Mailbox, rank: int, host: str, kernels: Kernels) -> None:
        self._kernels = kernels
        self.control = self.rows = GlooPair(mailbox, rank, host)

    def send_header(self, header: Header) -> Any:
        return self.control.send(torch.frombuffer(bytearray(header.pack()), dtype=torch.uint8))

    def receive_header(self) -> bytes:
        data = torch.zeros(HEADER_BYTES, dtype=torch.uint8)
        self.control.finish([self.control.receive(data)])
        return data.numpy().tobytes()

    def send_rows(self, rows: Array) -> Any:
        return self.rows.send(torch.from_numpy(np.ascontiguousarray(self._kernels.download(rows))))

    def receive_rows(self, count: int, width: int) -> Array:
        rows = torch.empty(count, width, dtype=torch.float32, device=self.rows.device)
        self.rows.finish([self.rows.receive(rows)])
        return self._kernels.upload(rows.numpy())

    def abort(self) -> None:
        self.control.abort()


class DistributedLink:
    def __init__(self, mailbox: Mailbox, epoch: int, side: Side, kind: str, host: str) -> None:
        self.kind, self._shapes = kind, side.shapes
        self._header = Header.before_first(epoch)
        self._control_sends: list[Any] = []
        self._row_sends: list[Any] = []
        try:
            self._end = _End(mailbox, ROUTER, host, side.kernels)
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def post(self, layer: int, share: Share) -> None:
        end, self._header = self._end, self._header.next(layer, share)
        try:
            self._control_sends = [
                end.send_header(self._header),
                end.control.send(torch.from_numpy(share.pairs)),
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
            return end.receive_rows(header.pairs, self._shapes[header.layer].out_width)
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def abort(self) -> None:
        self._end.abort()


def serve(mailbox: Mailbox, epoch: int, computer: Computer, host: str) -> None:
    """The worker's end. It ends by raising."""
    end = _End(mailbox, WORKER, host, computer.kernels)
    mailbox.on_close(end.abort)
    header = Header.before_first(epoch)
    while True:
        header = header.read_next(end.receive_header(), computer.shapes)
        pairs = torch.empty(2, header.pairs, dtype=torch.int32)
        end.control.finish([end.control.receive(pairs)])
        x = end.receive_rows(header.rows, computer.shapes[header.layer].width)
        y = computer.compute(header.layer, Share(x, pairs.numpy()))
        sent_header, sent_rows = end.send_header(header), end.send_rows(y)
        end.control.finish([sent_header])
        end.rows.finish([sent_rows])
