"""A worker's gRPC service."""

import threading
from collections.abc import Callable, Iterator

import grpc

from expertd import wire
from expertd.errors import ExpertdError
from expertd.links import letters, meeting
from expertd.links.mailbox import Mailbox
from expertd.worker.worker import Worker
from expertd_protos import worker_pb2, worker_pb2_grpc


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, worker: Worker, host: str, on_fatal: Callable[[ExpertdError], None]) -> None:
        """`on_fatal` hears of what another link would meet too, such as an unreadable checkpoint."""
        self._worker, self._host, self._on_fatal = worker, host, on_fatal

    def OpenLink(
        self, request_iterator: Iterator[worker_pb2.Letter], context: grpc.ServicerContext
    ) -> Iterator[worker_pb2.Letter]:
        mailbox = Mailbox()
        letters.receive(mailbox, request_iterator)
        threading.Thread(target=self._serve_link, args=(mailbox,), name="link", daemon=True).start()
        yield from letters.outgoing(mailbox)
        context.abort(grpc.StatusCode.ABORTED, str(mailbox.reason))

    def Load(self, request: worker_pb2.LoadRequest, context: grpc.ServicerContext) -> worker_pb2.LoadReply:
        try:
            self._worker.load([(key.layer, key.expert) for key in request.experts])
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except ExpertdError as error:
            self._on_fatal(error)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return worker_pb2.LoadReply()

    def GetStats(
        self, request: worker_pb2.GetStatsRequest, context: grpc.ServicerContext
    ) -> worker_pb2.WorkerStats:
        return wire.encode_stats(self._worker.stats())

    def GetExpertStats(
        self, request: worker_pb2.GetExpertStatsRequest, context: grpc.ServicerContext
    ) -> worker_pb2.ExpertStats:
        return worker_pb2.ExpertStats(**vars(self._worker.experts()))

    def _serve_link(self, mailbox: Mailbox) -> None:
        try:
            meeting.serve(mailbox, self._worker, self._host)
        except ExpertdError as error:
            self._on_fatal(error)
            mailbox.close(str(error))
        except Exception as error:  # it costs this link and no other, and the router is told why
            mailbox.close(str(error) or type(error).__name__)
