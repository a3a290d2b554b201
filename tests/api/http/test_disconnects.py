import psutil

from tests.support.servers import open_request
from tests.support.waiting import wait_for


def endless(number):
    """A third have a long prompt, and half are streamed. Each would run for thousands of steps."""
    prompt = [3 + number % 30, 3 + number // 30] + [5] * (2000 if number % 3 == 2 else 1)
    return {"prompt": prompt, "ignore_eos": True, "temperature": 0, "stream": number % 2 == 0}


def test_500_clients_leave_while_queued_in_prefill_and_in_decode(scripted):
    def load():
        router = scripted.router()
        return router.running, router.waiting, router.kv_blocks_used

    processes, usage = scripted.process.children(), []
    for first in range(0, 500, 100):
        steps = scripted.router().steps
        connections = [open_request(scripted, endless(first + n)) for n in range(100)]
        wait_for(lambda: sum(load()[:2]) == 100 and min(load()[0] - 3, load()[1]) > 0)
        for connection in connections:
            connection.close()
        wait_for(lambda: load() == (0, 0, 0))
        assert scripted.router().steps - steps < 2000  # none ran to its end
        usage.append((scripted.front.memory_info().rss, sum(map(psutil.Process.num_fds, processes))))
    assert usage[-1][0] - usage[1][0] < 8 << 20
    assert usage[-1][1] - usage[1][1] < 10
    assert "Traceback" not in scripted.output


def test_a_stop_string_ends_the_routers_work(scripted):
    steps = scripted.router().steps
    assert scripted.sdk.complete("<stop>", stop="END", temperature=0, ignore_eos=True).text == "ok "
    wait_for(lambda: scripted.router().running == 0)
    assert scripted.router().steps - steps < 2000
