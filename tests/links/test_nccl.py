"""Single calls on the nccl link, with gloo standing in for NCCL. `make gpu-check` runs the real one."""

import numpy as np
import pytest
import torch

from expertd.router.dispatch.failover import Failover
from expertd.runtime.errors import WorkerLost
from tests.support import models
from tests.support.engines import Parts, placed
from tests.support.exchange import Remote, stand_in_for_nccl
from tests.support.kernels import floats, triton_kernels


@pytest.mark.parametrize(
    ("lost_keys", "dtype", "replied"),
    [
        ((), torch.bfloat16, 2),
        (["steps offered", "sums offered"], torch.float32, 3),
        (["row formats", "sums offered"], torch.float32, 3),
    ],
    ids=["today", "a released router", "a released worker"],
)
def test_rows_take_the_second_group_and_an_abort_fails_the_step(
    tmp_path, monkeypatch, lost_keys, dtype, replied
):
    stand_in_for_nccl(monkeypatch)
    parts = Parts(models.save(models.build("granitemoe").bfloat16(), tmp_path), triton_kernels())
    if "steps offered" in lost_keys:  # such a router does not look for the worker's key either
        lost_keys = [*lost_keys, "row formats", "steps agreed"]
    far = Remote(parts, "far", lost_keys=lost_keys)
    rng = np.random.default_rng(0)
    call = [
        torch.tensor(values)
        for values in (floats(rng, 2, 60), np.int32([[0, 5], [7, -1]]), floats(rng, 2, 2))
    ]

    failover = Failover(placed(parts.kernels, parts.layers, [far.member]))
    with failover.attempt() as experts:
        assert experts.submit(0, *call).result().equal(parts.dispatcher.submit(0, *call).result())
    assert (far.router_group.sent[1:], far.group.sent[1:]) == (
        [((2, 60), dtype)],
        [((replied, 60), torch.float32)],
    )

    with pytest.raises(WorkerLost, match="no heartbeat"), failover.attempt() as experts:
        experts.submit(0, *call).result()
        far.member.store.close("no heartbeat")  # on a GPU, the reply could still have been on its way
    far.thread.join()
    assert far.group.freed.wait(10) and far.router_group.freed.wait(10)
