"""The link over torch.distributed.

Headers and pairs travel between the hosts over gloo, since both ends need them there. Rows follow over the
same group, or from GPU to GPU over NCCL. So a peer's death is seen on the host, in the wait for a header.
Over gloo alone, a small share travels as one parcel instead, if the worker has said that it takes them.
"""

from typing import Any

import torch

from expertd.links.base import HEADER_BYTES, Computer, Header, LinkError, Side
from expertd.links.groups import ROUTER, WORKER, GlooPair, NcclPair, Pair
from expertd.links.mailbox import Mailbox
from expertd.links.parcels import Parcel, Parcels
from expertd_kernels import Array, Kernels, Share


class _End:
    def __init__(self, mailbox: Mailbox, rank: int, kind: str, host: str, kernels: Kernels) -> None:
        self._kernels = kernels
        self.control = GlooPair(mailbox, rank, host)
        self.rows: Pair = self.control
        mailbox.on_close(self.control.abort)
        if kind == "nccl":
            self.rows = NcclPair(mailbox, rank, host, kernels.device)
            mailbox.on_close(self.rows.abort)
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

    def receive_rows(self, count: int, width: int) -> Array:
        rows = torch.empty(count, width, dtype=torch.float32, device=self.rows.device)
        self.rows.finish([self.rows.receive(rows)])
        return self._kernels.upload(rows.numpy()) if self.rows is self.control else rows

    def abort(self) -> None:
        self.control.abort()
        if self.rows is not self.control:
            self.rows.abort()


class DistributedLink:
    def __init__(self, mailbox: Mailbox, epoch: int, side: Side, kind: str, host: str) -> None:
        self.kind, self.on_host, self.deferred = kind, kind == "gloo", kind == "nccl"
        self._kernels, self._shapes = side.kernels, side.shapes
        self._header = Header.before_first(epoch)
        self._control_sends: list[Any] = []
        self._row_sends: list[Any] = []
        self._awaited: tuple[Parcel, list[Any]] | None = None
        try:
            self._end = _End(mailbox, ROUTER, kind, host, side.kernels)
        except RuntimeError as error:
            raise LinkError(str(error)) from error
        self._parcels = Parcels() if kind == "gloo" and mailbox.take("parcels") else None

    def post(self, layer: int, share: Share) -> None:
        end, self._header = self._end, self._header.next(layer, share)
        if self._parcels and (parcel := self._parcels.of(self._header, self._shapes[layer])):
            self._parcels.address(self._header)
            self._post_parcel(parcel, share)
            return
        pairs, self._awaited = torch.from_numpy(self._kernels.download(share.pairs)), None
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
            if self._awaited:
                parcel, transfers = self._awaited
                end.control.finish(transfers)
                header.check_reply(bytes(parcel.reply_header))
                return self._kernels.upload(parcel.out)
            header.check_reply(end.receive_header())
            end.control.finish(self._control_sends)
            end.rows.finish(self._row_sends)
            return end.receive_rows(header.pairs, self._shapes[header.layer].out_width)
        except RuntimeError as error:
            raise LinkError(str(error)) from error

    def abort(self) -> None:
        self._end.abort()

    def _post_parcel(self, parcel: Parcel, share: Share) -> None:
        """The receive is posted now, so that the worker need not wait for it."""
        download, control = self._kernels.download, self._end.control
        parcel.x[:], parcel.pairs[:] = download(share.x), download(share.pairs)
        try:
            self._awaited = parcel, [control.send(parcel.request), control.receive(parcel.reply)]
        except RuntimeError as error:
            raise LinkError(str(error)) from error


def serve(mailbox: Mailbox, epoch: int, computer: Computer, kind: str, host: str) -> None:
    """The worker's end. It ends by raising."""
    mailbox.put("parcels", b"")  # ahead of the letters that the router's end waits for
    end = _End(mailbox, WORKER, kind, host, computer.kernels)
    header, parcels = Header.before_first(epoch), Parcels()
    while True:
        end.control.finish([end.control.receive(parcels.whole)])
        data, joined = parcels.open()
        header = header.read_next(data, computer.shapes)
        if not joined:
            _answer_in_parts(end, header, computer)
        elif parcel := parcels.of(header, computer.shapes[header.layer]):
            computer.compute(header.layer, Share(computer.kernels.upload(parcel.x), parcel.pairs), parcel.out)
            parcel.reply_header[:] = data
            end.control.finish([end.control.send(parcel.reply)])
        else:
            raise LinkError(f"{header} does not fit a parcel")


def _answer_in_parts(end: _End, header: Header, computer: Computer) -> None:
    pairs = torch.empty(2, header.pairs, dtype=torch.int32)
    end.control.finish([end.control.receive(pairs)])
    x = end.receive_rows(header.rows, computer.shapes[header.layer].width)
    y = computer.compute(header.layer, Share(x, pairs.numpy()))
    sent_header, sent_rows = end.send_header(header), end.send_rows(y)
    end.control.finish([sent_header])
    end.rows.finish([sent_rows])
