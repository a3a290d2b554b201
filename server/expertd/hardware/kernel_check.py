"""What the router's and the workers' checks of their kernels share."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from expertd.runtime.errors import ExpertdError
from expertd_kernels import Kernels
from expertd_kernels.on_device import DeviceKernels

if TYPE_CHECKING:
    from expertd_kernels.self_check import Bench

log = logging.getLogger("expertd.hardware")


def bench_for(kernels: Kernels) -> "Bench | None":
    """Only a GPU's kernels are checked, since they are compiled on the host that they run on."""
    if not kernels.device.startswith("cuda"):
        return None
    from expertd_kernels.self_check import Bench

    return Bench(cast(DeviceKernels, kernels))


@contextlib.contextmanager
def checking(bench: "Bench") -> Iterator[None]:
    """A wrong kernel stops the start. Afterwards the device has back the memory that the check has freed."""
    import torch

    from expertd_kernels.self_check import WrongKernel

    began = time.perf_counter()
    try:
        yield
    except WrongKernel as error:
        raise ExpertdError(
            f"{error}. Serve with --kernels cpu meanwhile, and report this message "
            "with the GPU's name and the versions of its driver, torch and Triton"
        ) from error
    torch.cuda.empty_cache()
    seconds = time.perf_counter() - began
    log.info("%d kinds of kernel call agree with the reference (%.1f s)", len(bench.passed), seconds)
