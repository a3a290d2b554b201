"""gloo in NCCL's place, for a host with no GPU.

As with NCCL, a transfer can be captured, a dead peer raises no error, an abort leaves garbage, and the abort
returns only when no graph holds a transfer.
"""

import contextlib
import os
import threading
import time
import weakref
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import torch

from expertd.links import torch_private
from tests.support.graphs import Call, capturing


class _Transfer:
    def __init__(self, group, name, tensor):
        self._group, self._name, self._tensor, self._work = group, name, tensor, None

    def start(self):
        self._group.before(self._name, self._tensor)
        self._work = None
        with contextlib.suppress(RuntimeError):
            self._work = getattr(self._group.gloo, self._name)([self._tensor], 1 - self._group.rank, 0)

    def wait(self):
        if piece := capturing():
            piece.calls.append(Call("join", self._name, self.wait))
            return
        with contextlib.suppress(RuntimeError):
            if self._work:
                self._work.wait()
                return
        self._group.aborted.wait()
        if self._name == "recv":
            self._tensor.view(torch.uint8).fill_(0xFF)


class GlooAsNccl:
    """Takes the arguments that torch's ProcessGroupNCCL declares."""

    @staticmethod
    def Options(is_high_priority_stream=False):
        return SimpleNamespace(config=SimpleNamespace(blocking=1))

    def __init__(self, store, rank, size, options):
        assert options.config.blocking == 0 and os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
        self.sent, self.aborted, self.freed = [], threading.Event(), threading.Event()
        self.rank, self._store, self._size, self._captured = rank, store, size, weakref.WeakSet()
        self.send, self.recv = partial(self._transfer, "send"), partial(self._transfer, "recv")

    def eager_connect_single_device(self, device):
        group = torch.distributed.ProcessGroupGloo
        options = torch_private.gloo_options(group.create_device(hostname="127.0.0.1"), timedelta(minutes=2))
        self.gloo = group(self._store, self.rank, self._size, options)

    def before(self, name, tensor):
        if name == "send":
            self.sent.append((tuple(tensor.shape), tensor.dtype))

    def abort(self):
        self.aborted.set()
        with contextlib.suppress(RuntimeError):  # a receive that times out wakes whoever waits
            self.gloo.recv([torch.empty(1)], 1 - self.rank, 99).wait(timedelta(milliseconds=1))
        while self._captured:
            time.sleep(0.01)
        self.freed.set()

    def _transfer(self, name, tensors, peer, tag):
        if piece := capturing():
            self._captured.add(transfer := _Transfer(self, name, piece.frozen(tensors[0])))
            piece.calls.append(Call("transfer", name, transfer.start))
        else:
            (transfer := _Transfer(self, name, tensors[0])).start()
        return transfer
