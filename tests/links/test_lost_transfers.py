"""A gloo link whose worker process goes while a message is under way, far too large for the sockets."""

import subprocess
import sys
import threading
from concurrent.futures import Future

import numpy as np
import psutil
import pytest

from expertd.links import rendezvous
from expertd.links.base import LinkError
from expertd.router.cluster.remote import RemoteControl
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.channels import open_channel
from expertd.runtime.addresses import Address
from expertd_kernels import WeightedShare
from tests.support.engines import Parts
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

WORKER = """
import os, pathlib, signal, sys, time
from expertd.runtime.addresses import Address
from expertd.links import gloo
from expertd.rpc.auth import ClusterAuth
from expertd.rpc.server import RpcServer
from expertd.worker.service import WorkerService
from expertd_protos import worker_pb2_grpc
from tests.support.engines import Parts

folder, method, name = sys.argv[1:]
end = gloo._GlooEnd
start = getattr(end, method)

def start_and_go(*arguments):
    transfers = start(*arguments)
    time.sleep(0.002)
    os.kill(os.getpid(), signal.Signals[name])
    return transfers

setattr(end, method, start_and_go)
server = RpcServer(Address("127.0.0.1", 0), "expertd.v1.Worker", ClusterAuth())
service = WorkerService(Parts(pathlib.Path(folder)).workers[0], "127.0.0.1", print)
worker_pb2_grpc.add_WorkerServicer_to_server(service, server.grpc)
server.grpc.start()
print(server.address, flush=True)
sys.stdin.read()
"""
ROWS = 500_000


@pytest.mark.parametrize(
    ("method", "name"),
    [("expect_two_phase", "SIGSTOP"), ("send_two_phase", "SIGKILL")],
)
def test_the_router_wakes(tiny, request, method, name):
    def collect():
        try:
            outcome.set_result(link.collect())
        except LinkError as error:
            outcome.set_exception(error)

    command = [sys.executable, "-c", WORKER, tiny, method, name]
    worker = psutil.Popen(
        command, cwd=request.config.rootpath, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    request.addfinalizer(lambda: (worker.kill(), worker.communicate()))
    with open_channel(Address.parse(worker.stdout.readline().strip()), ClusterAuth()) as channel:
        store, outcome = RemoteControl(channel, "", ClusterAuth()).open_store(), Future()
        link = rendezvous.connect("gloo", store, Parts(tiny).dispatcher, "127.0.0.1")
        pairs = np.int32([range(ROWS), [-1] * ROWS])
        link.post(
            0,
            WeightedShare(np.zeros((ROWS, 60), np.float32), pairs, pairs[0], np.ones(ROWS, np.float32)),
            False,
        )
        threading.Thread(target=collect, daemon=True).start()
        wait_for(lambda: worker.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
        store.close("no heartbeat")
        assert isinstance(outcome.exception(20), LinkError)
