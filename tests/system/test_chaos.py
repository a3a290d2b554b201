"""A short run of `benchmarks/chaos.py`."""

import pytest

from tests.support.chaos import Chaos, traffic

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("link", "more"), [("shm", ["kill", "kill"]), ("gloo", ["kill_router"])])
def test_faults_fail_no_request_and_change_no_bit(tiny, link, more):
    with Chaos(tiny, link, seed=link) as chaos:
        with traffic(chaos.server.ready().sdk) as answered:
            for faults in chaos.rng.sample([["kill"], ["freeze", "hang"], ["join"], ["drain"], more], 5):
                chaos.strike(answered, *faults)
        assert len(answered) >= 5
        assert chaos.server.router().kv_blocks_used == 0
