"""A worker's gRPC service."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

import grpc

from expertd import rpc, wire
from expertd.addresses import own_host_towards
from expertd.errors import ExpertdError
from expertd.links import letters, meeting
from expertd.links.mailbox import Mailbox
from expertd.worker.seniority import Routers
from expertd.worker.worker import Worker
from expertd_protos import worker_pb2, worker_pb2_grpc


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, worker: Worker, host: str | None, on_fatal: Callable[[ExpertdError], None]) -> None:
        """Links listen on `host`, or without one on the address that leads to their router.

        `on_fatal` hears of what another link would meet too, such as an unreadable checkpoint.
        """
        self.leaving, self.routers = threading.Event(), Routers()
        self._worker, self._host, self._on_fatal = worker, host, on_fatal
        self._obeying = threading.Lock()
        self._mailboxes: set[Mailbox] = set()

    def leave(self) -> None:
        self.leaving.set()
        self._announce()

    def OpenLink(
        self, request_iterator: Iterator[worker_pb2.Letter], context: grpc.ServicerContext
    ) -> Iterator[worker_pb2.Letter]:
        mailbox, host = Mailbox(), self._host or own_host_towards(rpc.peer_of(context))
        letters.receive(mailbox, request_iterator)
        threading.Thread(target=self._serve_link, args=(mailbox, host), name="link", daemon=True).start()
        yield from letters.outgoing(mailbox)
        context.abort(grpc.StatusCode.ABORTED, str(mailbox.reason))

    def Load(self, request: worker_pb2.LoadRequest, context: grpc.ServicerContext) -> worker_pb2.LoadReply:
        try:
            with self._obeying:
                if request.router not in ("", self.routers.oldest):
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
            replace(self._worker.stats(), rebalancer=self.routers.oldest, draining=self.leaving.is_set())
        )

    def GetExpertStats(
        self, request: worker_pb2.GetExpertStatsRequest, context: grpc.ServicerContext
    ) -> worker_pb2.ExpertStats:
        return worker_pb2.ExpertStats(**vars(self._worker.experts()))

    def _announce(self) -> None:
        """Has every router ask for the statistics soon, since an idle one seldom does."""
        for mailbox in list(self._mailboxes):
            mailbox.put("news", b"")

    def _serve_link(self, mailbox: Mailbox, host: str) -> None:
        def forget() -> None:
            self._mailboxes.remove(mailbox)
            self.routers.remove(mailbox)
            self._announce()

        try:
            self.routers.add(mailbox, mailbox.get("router").decode())
            self._mailboxes.add(mailbox)
            mailbox.on_close(forget)  # not when this thread ends, which gloo may keep waiting
            self._announce()
            meeting.serve(mailbox, self._worker, host)
        except ExpertdError as error:
            self._on_fatal(error)
            mailbox.close(str(error))
        except Exception as error:  # it costs this link and no other, and the router is told why
            mailbox.close(str(error) or type(error).__name__)
