"""gloo in NCCL's place, for a host with no GPU."""

import contextlib
import os
from datetime import timedelta
from types import SimpleNamespace

import torch

from expertd.links import torch_private


class GlooAsNccl:
    """Takes the arguments that torch's ProcessGroupNCCL declares."""

    @staticmethod
    def Options(is_high_priority_stream=False):
        return SimpleNamespace(config=SimpleNamespace(blocking=1))

    def __init__(self, store, rank, size, options):
        assert options.config.blocking == 0 and os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
        self.sent, self.aborted = [], False
        self._store, self._rank, self._size = store, rank, size

    def eager_connect_single_device(self, device):
        group = torch.distributed.ProcessGroupGloo
        options = torch_private.gloo_options(group.create_device(hostname="127.0.0.1"), timedelta(minutes=2))
        self._gloo = group(self._store, self._rank, self._size, options)
        self.recv = self._gloo.recv

    def send(self, tensors, peer, tag):
        self.sent.append(tuple(tensors[0].shape))
        return self._gloo.send(tensors, peer, tag)

    def abort(self):
        self.aborted = True
        with contextlib.suppress(RuntimeError):  # a receive that times out wakes whoever waits
            self.recv([torch.empty(1)], 1 - self._rank, 99).wait(timedelta(milliseconds=1))
