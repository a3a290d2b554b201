"""A worker's gRPC service."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import grpc

from expertd.hardware.devices import check_device
from expertd.links import rendezvous, store_stream
from expertd.links.store import RendezvousStore
from expertd.rpc import wire
from expertd.rpc.server import peer_of
from expertd.runtime import watchdog
from expertd.runtime.addresses import own_host_towards
from expertd.runtime.errors import DeviceFailed, ExpertdError
from expertd.worker.leader import LeaderElection
from expertd.worker.worker import Worker
from expertd_protos import worker_pb2, worker_pb2_grpc


class _OpenLink(NamedTuple):
    router: str
    thread: threading.Thread


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, worker: Worker, host: str | None, on_fatal: Callable[[ExpertdError], None]) -> None:
        """Links listen on `host`, or without one on the address that leads to their router.

        `on_fatal` hears of what another link would meet too, such as an unreadable checkpoint.
        """
        self.leaving, self.stopping = threading.Event(), threading.Event()  # in good order; in any way
        self.routers = LeaderElection()
        self._worker, self._host, self._on_fatal = worker, host, on_fatal
        self._loading = threading.Lock()
        self._links: dict[RendezvousStore, _OpenLink] = {}

    def leave(self) -> None:
        self.stopping.set()
        self.leaving.set()
        self._announce()

    def fail(self, reason: str) -> None:
        """Tells every router why. Once the server stops, their calls would only be cancelled."""
        self.stopping.set()
        for store in list(self._links):
            store.close(reason)

    def has_router(self, thread: threading.Thread | None) -> bool:
        """Whether that thread serves a link that is still open."""
        return any(link.thread is thread for link in list(self._links.values()))

    def OpenLink(
        self, request_iterator: Iterator[worker_pb2.Letter], context: grpc.ServicerContext
    ) -> Iterator[worker_pb2.Letter]:
        store = RendezvousStore()
        host = self._host or own_host_towards(peer_of(context))
        store_stream.receive(store, request_iterator)
        threading.Thread(target=self._serve_link, args=(store, host), name="link", daemon=True).start()
        yield from store_stream.outgoing(store)
        context.abort(grpc.StatusCode.ABORTED, str(store.reason))

    def Load(self, request: worker_pb2.LoadRequest, context: grpc.ServicerContext) -> worker_pb2.LoadReply:
        try:
            with self._loading:
                if request.router not in ("", self.routers.leader):
                    context.abort(grpc.StatusCode.ABORTED, "an older router places this worker's experts")
                self._worker.load([(key.layer, key.expert) for key in request.experts])
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except ExpertdError as error:
            self._on_fatal(error)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        self._announce()
        return worker_pb2.LoadReply()

    def Measure(
        self, request: worker_pb2.MeasureRequest, context: grpc.ServicerContext
    ) -> worker_pb2.Measurement:
        try:
            return worker_pb2.Measurement(expert_seconds=self._worker.measure())
        except ExpertdError as error:
            self._on_fatal(error)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def GetStats(
        self, request: worker_pb2.GetStatsRequest, context: grpc.ServicerContext
    ) -> worker_pb2.WorkerStats:
        return wire.encode_stats(
            replace(self._worker.stats(), rebalancer=self.routers.leader, draining=self.leaving.is_set())
        )

    def GetExpertStats(
        self, request: worker_pb2.GetExpertStatsRequest, context: grpc.ServicerContext
    ) -> worker_pb2.ExpertStats:
        return worker_pb2.ExpertStats(**vars(self._worker.experts()))

    def GetActivity(
        self, request: worker_pb2.GetActivityRequest, context: grpc.ServicerContext
    ) -> worker_pb2.Activity:
        threads = {link.router: link.thread for link in list(self._links.values())}  # each router's newest
        thread = threads.get(request.router)
        return worker_pb2.Activity(
            **(self._worker.activity(thread) if thread else watchdog.moving())._asdict()
        )

    def _announce(self) -> None:
        """Has every router ask for the statistics soon, since an idle one seldom does."""
        for store in list(self._links):
            store.put("news", b"")

    def _serve_link(self, store: RendezvousStore, host: str) -> None:
        def forget() -> None:
            del self._links[store]
            self.routers.remove(store)
            self._announce()

        try:
            router = store.get("router").decode()
            self.routers.add(store, router)
            self._links[store] = _OpenLink(router, threading.current_thread())
            store.on_close(forget)  # not when this thread ends, which gloo may keep waiting
            self._announce()
            rendezvous.serve(store, self._worker.executor, host, lambda: len(self._links) == 1)
        except ExpertdError as error:
            self._on_fatal(error)
            store.close(str(error))
        except Exception as error:  # it costs this link and no other, and the router is told why
            store.close(str(error) or type(error).__name__)
            self._check_device()

    def _check_device(self) -> None:
        try:
            check_device(self._worker.executor.kernels)
        except DeviceFailed as error:
            self._on_fatal(error)
