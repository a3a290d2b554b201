"""On PYTHONPATH with the checkout, this gives `--kernels=triton` processes on a CPU what a GPU's would have.

Their graphs are recorded, and `--link=nccl` joins them over gloo.
"""

import os
import sys

if {"router", "worker"} & set(sys.orig_argv):
    os.environ["TRITON_INTERPRET"] = "1"

    from tests.support.interpreter import mend_interpreter

    mend_interpreter()

    import torch.distributed

    from expertd.router.cluster import admission
    from expertd.router.graphs import padded_step
    from tests.support import graphs
    from tests.support.nccl import GlooAsNccl

    def choose_link(asked, router, worker, choose=admission.choose_link):
        return asked if asked == "nccl" else choose(asked, router, worker)

    graphs.install()
    torch.distributed.ProcessGroupNCCL, admission.choose_link = GlooAsNccl, choose_link
    padded_step.BATCH_SIZES, padded_step.TABLE_WIDTHS = (1, 4), (8,)  # the interpreter is slow to check more
