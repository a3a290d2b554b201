"""CUDA graphs for a host with no GPU. A capture records calls with their arguments, and runs none of them.

As on a GPU, a replay sees none of the model's Python, keeps no memory alive but its own, and finds garbage in
that. A capture fails if the host reads a tensor or brings one.
"""

import contextlib
import ctypes
import threading
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from expertd_kernels.triton import device, graphs

_HOST_READS = {"tolist", "numpy", "item", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_ALLOCATIONS = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided"}
_interpreter = threading.Lock()  # it patches Triton's modules while it runs
_thread = threading.local()


class Call(NamedTuple):
    kind: str  # launch, transfer or join
    name: str
    run: object


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in _HOST_READS:
            raise RuntimeError(f"the host reads a tensor with {function.__name__}")
        return function(*arguments, **keywords or {})


class _Recorder(TorchDispatchMode):
    def __init__(self, piece):
        super().__init__()
        self._piece = piece

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        piece, name, keywords = self._piece, operation.overloadpacket.__name__, keywords or {}
        if name in ("_local_scalar_dense", "nonzero") or (name == "lift_fresh" and arguments[0].ndim):
            raise RuntimeError(f"{name} needs the host")
        if name == "lift_fresh":
            return piece.own(arguments[0].clone(), poisoned=False)
        if operation.is_view or name == "_unsafe_view":
            return operation(*arguments, **keywords)
        if name in _ALLOCATIONS:
            return piece.own(operation(*arguments, **keywords).zero_())
        frozen, named = piece.frozen((arguments, keywords))
        if operation._schema.is_mutable:
            piece.calls.append(Call("launch", name, lambda: operation(*frozen, **named)))
            return keywords.get("out", arguments[0])
        results = tree_map_only(torch.Tensor, piece.own, operation(*arguments, **keywords))

        def run():
            for kept, fresh in zip(
                tree_leaves(results), tree_leaves(operation(*frozen, **named)), strict=True
            ):
                kept.copy_(fresh)

        piece.calls.append(Call("launch", name, run))
        return results


class RecordedPiece:
    def __init__(self, _):
        self.calls, self._pool, self._poisoned, self._borrowed = [], set(), [], []

    def begin(self):
        self._modes = contextlib.ExitStack()
        for mode in (_NoHostReads(), _Recorder(self)):
            self._modes.enter_context(mode)
        _thread.piece = self

    def end(self):
        _thread.piece = None
        self._modes.close()
        del self._modes
        kinds = [call.kind for call in self.calls]
        assert kinds.count("transfer") == kinds.count("join"), (
            "CUDA cannot end a capture with a stream astray"
        )

    def replay(self):
        assert not any(storage.expired() for storage in self._borrowed), "the graph uses freed memory"
        for storage in self._poisoned:
            storage.fill_(0xFF)  # NaN, or -1
        for call in self.calls:
            call.run()

    def own(self, tensor, poisoned=True):
        self._pool.add(tensor.untyped_storage().data_ptr())
        if poisoned:
            self._poisoned.append(tensor.untyped_storage())
        return tensor

    def frozen(self, values):
        """Each tensor becomes its address."""

        def address(tensor):
            storage = tensor.untyped_storage()
            if storage.data_ptr() in self._pool or not storage.nbytes():
                return tensor.detach()
            self._borrowed.append(StorageWeakRef(storage))
            memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
            whole = torch.frombuffer(memory, dtype=tensor.dtype, count=len(memory) // tensor.itemsize)
            return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        with _disable_current_modes():
            return tree_map_only(torch.Tensor, address, values)


def capturing():
    """This thread's open piece, if it has one."""
    return getattr(_thread, "piece", None)


def install(patch=setattr, set_item=dict.__setitem__):
    """Gives the interpreted kernels graphs. Tests pass monkeypatch's two methods."""
    launch = device.launch

    def locked(*arguments, **constants):
        with _interpreter:
            launch(*arguments, **constants)

    def launch_or_record(kernel, grid, *arguments, **constants):
        if not (piece := capturing()):
            return locked(kernel, grid, *arguments, **constants)
        frozen = [piece.frozen(one) if torch.is_tensor(one) else one for one in arguments]
        return piece.calls.append(
            Call("launch", kernel.fn.__name__, lambda: locked(kernel, grid, *frozen, **constants))
        )

    patch(device, "launch", launch_or_record)
    set_item(graphs.PIECES, "cpu", RecordedPiece)
