"""The link between two GPUs. Headers travel between the hosts over gloo, and rows over NCCL.

It carries single calls, whose pairs and weights go with the header since both hosts need them, and whole
decode steps. Either way the worker returns one float32 sum for each row.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch

from expertd.links.base import (
    EVERY_LAYER,
    HEADER_BYTES,
    SUMS_OFFERED,
    DeviceRows,
    Endpoint,
    Header,
    LinkError,
    Version,
    sum_on_device,
)
from expertd.links.process_groups import ROUTER, WORKER, GlooPair, NcclPair
from expertd.links.step_server import StepServer
from expertd.links.steps import STEPS_OFFERED, StepExecutor, StepOrder, order_bytes
from expertd.links.store import RendezvousStore
from expertd_kernels import Array, Format, Host, Kernels, Share, WeightedShare
from expertd_kernels.on_device import DeviceKernels

# Keys of the store. Released versions know none, and send every row in float32.
_ROW_FORMATS, _STEPS_AGREED = "row formats", "steps agreed"
_PAIRS_A_ROW = 16  # the summing kernel is compiled for each multiple of it


class _NcclEnd:
    def __init__(self, store: RendezvousStore, rank: int, host: str, device: str) -> None:
        self.control = GlooPair(store, rank, host)
        store.on_close(self.control.abort)
        self.rows = NcclPair(store, rank, host, device)
        store.on_close(self.rows.abort)
        self.rows.connect(rank)

    def send_control(self, data: bytes) -> Any:
        return self.control.send(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def receive_control(self, most: int) -> bytes:
        data = torch.zeros(most, dtype=torch.uint8)
        self.control.finish([self.control.receive(data)])
        return data.numpy().tobytes()

    def send_rows(self, rows: Array, format: Format = Format.FLOAT32) -> Any:
        return self.rows.send(cast(torch.Tensor, rows).to(getattr(torch, format)).contiguous())

    def receive_rows(self, count: int, width: int, format: Format = Format.FLOAT32) -> torch.Tensor:
        rows = torch.empty(count, width, dtype=getattr(torch, format), device=self.rows.device)
        self.rows.finish([self.rows.receive(rows)])
        return rows


@contextlib.contextmanager
def _as_link_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:  # which is no fault of the worker's
        raise
    except RuntimeError as error:
        raise LinkError(str(error)) from error


class NcclLink:
    kind, on_host, deferred = "nccl", False, True

    def __init__(self, store: RendezvousStore, epoch: int, endpoint: Endpoint, host: str) -> None:
        self._shapes = endpoint.shapes
        self._header = Header.before_first(epoch)
        self._control_sends: list[Any] = []
        self._transfers: list[Any] = []
        with _as_link_error():
            self._end = _NcclEnd(store, ROUTER, host, endpoint.kernels.device)
        formats = store.get(_ROW_FORMATS).decode() if store.has(_ROW_FORMATS) else ""
        self.row_formats: Sequence[Format] = list(map(Format, formats.split()))
        store.put(_STEPS_AGREED, formats.encode())
        self._version = Version.SUMS if store.has(SUMS_OFFERED) else Version.PAIRS

    def post(self, layer: int, share: WeightedShare, narrow: bool) -> None:
        """Rows cross as the worker's products will round them, whatever `narrow` says."""
        end, format = self._end, self.row_formats[layer] if self.row_formats else Format.FLOAT32
        self._header, self._share = self._header.next(layer, share, self._version), share
        weights = [share.weights.view(np.int32)] if self._version == Version.SUMS else []
        pairs = torch.from_numpy(np.vstack([share.pairs, *weights]))
        with _as_link_error():
            self._control_sends += [end.send_control(self._header.pack()), end.control.send(pairs)]
            self._transfers.append(end.send_rows(share.x, format))

    def collect(self) -> DeviceRows:
        end, header, (_, pairs, tokens, weights) = self._end, self._header, self._share
        if self._version == Version.SUMS:
            tokens = tokens[np.unique(pairs[0], return_index=True)[1]]
            weights = np.ones(len(tokens), np.float32)
        with _as_link_error():
            header.read_reply(end.receive_control(HEADER_BYTES))
            self._finish_control()
            self.join()
            rows = end.receive_rows(len(tokens), self._shapes[header.layer].output_size)
        return DeviceRows(rows, tokens, weights)

    def order(self, order: StepOrder, owned: Host) -> None:
        self._header = self._header.next_step(order.size, order.top_k)
        with _as_link_error():
            self._finish_control()  # the last order has been answered, so this does not wait
            self._control_sends.append(self._end.send_control(self._header.pack() + order.pack(owned)))

    def post_frame(self, frame: Array, sums: Array) -> None:
        pair = self._end.rows
        with _as_link_error():
            self._transfers.append(pair.send(cast(torch.Tensor, frame)))
            self._transfers.append(pair.receive(cast(torch.Tensor, sums)))

    def join(self) -> None:
        transfers, self._transfers = self._transfers, []
        with _as_link_error():
            self._end.rows.finish(transfers)

    def abort(self) -> None:
        self._end.control.abort()
        self._end.rows.abort()

    def _finish_control(self) -> None:
        sends, self._control_sends = self._control_sends, []
        self._end.control.finish(sends)


def serve(
    store: RendezvousStore, epoch: int, executor: StepExecutor, host: str, is_only_link: Callable[[], bool]
) -> None:
    """Runs the worker's end. It ends by raising."""
    shapes, kernels = executor.shapes, cast(DeviceKernels, executor.kernels)
    formats = list(map(kernels.row_format, executor.tables))
    store.put(_ROW_FORMATS, " ".join(formats).encode())
    for width in {shape.output_size for shape in shapes}:  # so that no request waits for the compiler
        _sum_by_row(kernels, DeviceRows(kernels.zeros(1, width), np.zeros(1, int), np.ones(1, np.float32)), 1)
    end = _NcclEnd(store, WORKER, host, kernels.device)
    if not (store.has(STEPS_OFFERED) and store.get(_STEPS_AGREED)):
        formats = [Format.FLOAT32] * len(shapes)
    header, experts = Header.before_first(epoch), sum(shape.experts for shape in shapes)
    with contextlib.closing(StepServer(end.rows, executor, formats, is_only_link)) as steps:
        while True:
            message = end.receive_control(HEADER_BYTES + order_bytes(experts))
            header = header.read_next(message[:HEADER_BYTES], shapes, steps=True)
            if header.layer == EVERY_LAYER:
                steps.serve(*StepOrder.unpack(header, message[HEADER_BYTES:], experts))
            else:
                _serve_call(end, executor, header, formats[header.layer])


def _sum_by_row(kernels: Kernels, outputs: DeviceRows, rows: int) -> Array:
    most = -(-int(np.bincount(outputs.tokens).max()) // _PAIRS_A_ROW) * _PAIRS_A_ROW
    return sum_on_device(kernels, [outputs], (rows, most), outputs.rows.shape[1])


def _serve_call(end: _NcclEnd, executor: StepExecutor, header: Header, format: Format) -> None:
    pairs = torch.empty(2 if header.version == Version.PAIRS else 3, header.pairs, dtype=torch.int32)
    end.control.finish([end.control.receive(pairs)])
    x = end.receive_rows(header.rows, executor.shapes[header.layer].hidden_size, format)
    y = executor.compute(header.layer, Share(x, pairs.numpy()[:2]))
    if header.version != Version.PAIRS:
        rows, _, weights = pairs.numpy()
        y = _sum_by_row(executor.kernels, DeviceRows(y, rows, weights.view(np.float32)), header.rows)
    sent_header, sent_rows = end.send_control(header.pack()), end.send_rows(y)
    end.control.finish([sent_header])
    end.rows.finish([sent_rows])
