"""A short run of `benchmarks/chaos.py`."""

import pytest

from tests.support.chaos import Chaos, traffic

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("link", "more"), [("shm", "hang"), ("gloo", "kill_router")])
def test_faults_fail_no_request_and_change_no_bit(tiny, link, more):
    with Chaos(tiny, link, seed=link) as chaos:
        with traffic(chaos.server.ready().sdk) as answered:
            for fault in chaos.rng.sample(["kill", "freeze", "join", "drain", more], 5):
                chaos.strike(answered, fault)
            chaos.strike(answered, "kill", "kill")
        assert len(answered) >= 5
        assert chaos.server.router().kv_blocks_used == 0
