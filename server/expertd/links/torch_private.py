"""The only use of torch's private API, for process groups. A test fails when that changes."""

from datetime import timedelta
from typing import Any

import torch.distributed
from torch._C._distributed_c10d import Store as Store  # only here does it have types


def gloo_options(device: Any, timeout: timedelta) -> Any:
    """Naming the `device` is the only way to choose the address that gloo listens on."""
    group: Any = torch.distributed.ProcessGroupGloo
    options = group._Options()
    options._devices = [device]
    options._threads = 1
    set_timeout(options, timeout)
    return options


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout
