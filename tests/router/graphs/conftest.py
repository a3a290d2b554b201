import pytest

from expertd.router.graphs import padded_step
from tests.support import graphs
from tests.support.kernels import GPU


@pytest.fixture(autouse=True)
def few_shapes(monkeypatch):
    """Graphs are recorded, unless `make gpu-check` names a GPU."""
    if GPU in (None, "cpu"):
        graphs.install(monkeypatch.setattr, monkeypatch.setitem)
    monkeypatch.setattr(padded_step, "BATCH_SIZES", (1, 3))
    monkeypatch.setattr(padded_step, "TABLE_WIDTHS", (1, 4))
