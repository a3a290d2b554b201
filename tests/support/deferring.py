"""A stand-in for CUDA that defers each stream's work, and runs it in a seeded order that the events allow.

Within `with DeferringDevice(seed):` every torch operation, Triton launch and copy is queued. New memory is
poisoned until its turn comes, and a queued copy reads and writes by address, as a copy engine does.
"""

import contextlib
import ctypes
import random
import threading
import weakref
from collections import Counter, deque
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from expertd_kernels.triton import TritonKernels, streams
from expertd_kernels.triton import device as gpu

aten = torch.ops.aten
ALREADY_REGISTERED, NOT_REGISTERED = 712, 713


class Event(NamedTuple):
    stream: "Stream"
    position: int

    def query(self):
        return self.stream.finished >= self.position

    def synchronize(self):
        self.stream.device.wait_on_host(self)


class Stream:
    def __init__(self, device):
        self.device, self.queue, self.queued, self.finished = device, deque(), 0, 0
        # The extremes find most races: work that runs as soon as it may, or only when something needs it.
        self.eagerness = device.random.choice([0, 0, 0.5, 1, 1])
        device.streams.append(self)

    def put(self, work):
        with self.device.lock:
            self.device.require_bound_thread()
            self.queue.append(work)
            self.queued += 1
            self.device.advance()

    wait_event = put

    def record_event(self):
        self.device.require_bound_thread()
        return Event(self, self.queued)

    def synchronize(self):
        Event(self, self.queued).synchronize()

    @property
    def can_run(self):
        return bool(self.queue) and (not isinstance(self.queue[0], Event) or self.queue[0].query())

    def run_until(self, position):
        while self.finished < position:
            work = self.queue.popleft()
            if isinstance(work, Event):
                work.stream.run_until(work.position)
            else:
                with self.device.at_once():
                    work()
            self.finished += 1


class _Thread(threading.local):
    is_bound = is_at_once = False
    stream = None


class _Deferral(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and importing dynamo takes seconds.

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        return self._device.dispatch(operation, arguments, keywords or {})


class DeferringDevice:
    """It has the part of `torch.cuda` that `streams` uses."""

    def __init__(self, seed):
        self.random, self.lock, self.streams = random.Random(seed), threading.RLock(), []
        self.default = Stream(self)
        self.host_waits = Counter()  # by thread
        self.registered = {}  # the size at each address
        self.unbound_threads = set()
        self._thread, self._exit, self._is_open = _Thread(), contextlib.ExitStack(), False
        self._backing = []  # so that a use after free reads poison, and does not crash

    def __enter__(self):
        patch = self._exit.enter_context(pytest.MonkeyPatch.context())
        launch, peek = gpu.launch, gpu.peek
        patch.setattr(streams, "cuda_for", lambda device: self)
        patch.setattr(
            gpu, "launch", lambda *values, **named: self.default.put(lambda: launch(*values, **named))
        )
        patch.setattr(gpu, "to_device", self._to_device)
        patch.setattr(gpu, "to_host", self._to_host)
        patch.setattr(gpu, "peek", lambda tensor: self.require_bound_thread() or peek(tensor))
        self._exit.enter_context(_Deferral(self))
        self._is_open = True
        return self

    def __exit__(self, *_):
        self._is_open = False
        self._exit.close()

    @property
    def waits(self):
        """How often this thread has waited for the device."""
        return self.host_waits[threading.current_thread()]

    @contextlib.contextmanager
    def at_once(self):
        """Runs operations now, outside of any stream's order."""
        before, self._thread.is_at_once = self._thread.is_at_once, True
        try:
            with _disable_current_modes():
                yield
        finally:
            self._thread.is_at_once = before

    def require_bound_thread(self):
        if not self._thread.is_bound:
            self.unbound_threads.add(threading.current_thread().name)

    def advance(self):
        for stream in self._shuffled() * 2:
            while stream.can_run and self.random.random() < stream.eagerness:
                stream.run_until(stream.finished + 1)

    def wait_on_host(self, *events):
        with self.lock:
            self.host_waits[threading.current_thread()] += 1
            if not self._thread.is_at_once:  # The garbage collector may interrupt queued work.
                for event in events:
                    event.stream.run_until(event.position)

    def dispatch(self, operation, arguments, keywords):
        def run():
            return operation(*arguments, **keywords)

        if operation.is_view:
            return run()
        if self._thread.stream:
            assert operation is aten.copy_.default and arguments[2], "a copy stream takes asynchronous copies"
            return self._copy(*arguments[:2])
        if operation is aten._local_scalar_dense.default:
            self.default.synchronize()
            return run()
        if operation is aten.empty.memory_format and keywords.get("dtype") is torch.uint8:
            return self._slab(*arguments[0])
        if operation._schema.is_mutable:
            self.default.put(run)
            return keywords.get("out", arguments[0])
        results = run()  # for their shapes
        for result in tree_leaves(results):
            result.fill_(torch.nan if result.is_floating_point() else 0)
        if "empty" not in operation.__name__:
            self.default.put(lambda: torch._foreach_copy_(tree_leaves(results), tree_leaves(run())))
        return results

    def _shuffled(self):
        return self.random.sample(self.streams, len(self.streams))

    def _slab(self, size):
        """Like torch's allocator, it lets the default stream use the memory before and after its owner."""
        self._backing.append(backing := np.full(size, 255, np.uint8))
        self.default.put(lambda: backing.fill(255))
        view = backing[:]
        weakref.finalize(view, lambda: self._is_open and self.default.put(lambda: backing.fill(255)))
        return torch.from_numpy(view)

    def _copy(self, target, source):
        stream, to, origin, size = self._thread.stream, target.data_ptr(), source.data_ptr(), source.nbytes
        on_device = any(0 <= to - slab.ctypes.data < slab.nbytes for slab in self._backing)
        host = origin if on_device else to
        stream.put(lambda: ctypes.memmove(to, origin, size))
        if not any(0 <= host - start <= length - size for start, length in self.registered.items()):
            stream.synchronize()  # as a copy of pageable memory does
        return target

    def _to_device(self, values, device):
        with self.at_once():
            staged = torch.tensor(values)
        return staged.clone()

    def _to_host(self, tensors):
        self.default.synchronize()
        with self.at_once():
            return [tensor.numpy().copy() for tensor in tensors]

    def set_device(self, device):
        self._thread.is_bound = True

    def device(self, device):
        return contextlib.nullcontext()

    def Stream(self, device, priority):
        return Stream(self)

    def current_stream(self, device):
        return self.default

    @contextlib.contextmanager
    def stream(self, stream):
        with self.lock, _Deferral(self):
            self._thread.stream = stream
            try:
                yield
            finally:
                self._thread.stream = None

    def empty_cache(self):
        self.wait_on_host(*(Event(stream, stream.queued) for stream in self._shuffled()))

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size, flags):
        if any(-size < address - start < length for start, length in self.registered.items()):
            return ALREADY_REGISTERED
        self.registered[address] = size
        return 0

    def cudaHostUnregister(self, address):
        return 0 if self.registered.pop(address, None) else NOT_REGISTERED

    def check_error(self, code):
        assert code == 0


class AddressTable:
    """Like the Triton table for gated float32 experts, but so quick that a test can try many seeds."""

    def __init__(self, shape):
        self.shape, self._held, self._is_stale = shape, {}, False
        self._entries = np.zeros((shape.experts, 3), np.int64)
        self._uploaded, self._tally = gpu.to_device(self._entries, "cpu"), np.zeros((shape.experts, 2), int)

    def put(self, index, expert):
        self._held[index], self._is_stale = expert, True
        self._entries[index] = [weight.values.data_ptr() for weight in expert]

    def drop(self, index):
        del self._held[index]

    def flush(self):
        if self._is_stale:
            self._uploaded.copy_(gpu.to_device(self._entries, "cpu"))
            self._is_stale = False

    def warm_up(self):
        pass

    def tally(self):
        return gpu.peek(torch.from_numpy(self._tally))

    def kernel(self, x, pairs, out, keep_tally):
        rows, ids = np.asarray(pairs)
        out.zero_()
        for expert in set(ids.tolist()) - {-1}:
            gate, up, down = map(self._matrix, self._uploaded[expert].tolist())
            inputs = x[rows[ids == expert]].float()
            gated = torch.nn.functional.silu(inputs @ gate.view(-1, x.shape[1]).T)
            hidden = gated * (inputs @ up.view(-1, x.shape[1]).T)
            out[ids == expert] = hidden @ down.view(x.shape[1], -1).T
            self._tally[expert] += (1, len(inputs)) if keep_tally else 0

    def _matrix(self, address):
        values = ctypes.c_float * (self.shape.hidden_size * self.shape.intermediate_size)
        return torch.frombuffer(values.from_address(address), dtype=torch.float32)


class AddressKernels(TritonKernels):
    def __init__(self, deferring):
        super().__init__("cpu")
        self._stream = deferring.default

    def expert_table(self, shape, format):
        return AddressTable(shape)

    def experts(self, share, table, out=None):
        table.flush()
        y = torch.empty(share.pairs.shape[1], table.shape.output_size)
        self._stream.put(lambda: table.kernel(share.x, share.pairs, y, torch.is_tensor(share.pairs)))
        return y
