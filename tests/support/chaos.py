"""Strikes a server's processes at random while clients check every answer."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.freezing import busiest_thread, frozen
from tests.support.servers import Command, Server, alive, free_port
from tests.support.waiting import wait_for

OPTIONS = {"ignore_eos": True, "seed": 1, "n": 2, "logprobs": 1, "echo": True, "return_token_ids": True}
CLIENTS, PROMPTS = 3, 6
PATIENCE = 200  # seconds


def answer(sdk, number, tokens=40):
    """All of a streamed answer that no fault may change."""
    prompt = random.Random(number).choices(range(5, 250), k=30)
    chunks = list(sdk.complete_stream(prompt, max_tokens=tokens, **OPTIONS))
    parts = [choice for chunk in chunks for choice in chunk.choices]
    return sorted(parts, key=lambda choice: choice.index), chunks[-1].usage.completion_tokens


class Answered(list):
    """For each answer so far, the client that got it."""

    clients = ()

    def catch_up(self):
        """Returns when each client has the answer to a request that it made after this call."""
        start = len(self)

        def has_caught_up():
            self.raise_failure()
            return all(self[start:].count(client) >= 2 for client in range(CLIENTS))

        wait_for(has_caught_up, PATIENCE)

    def raise_failure(self):
        for client in self.clients:
            if client.done():
                client.result()


@contextlib.contextmanager
def traffic(sdk, pause=0.05, tokens=40):
    """Gives the list of the answers so far. Its end raises if any failed or changed."""

    def keep_asking(client):
        while not over.wait(pause):
            number = (client + len(answered)) % PROMPTS
            assert answer(sdk, number, tokens) == expected[number]
            answered.append(client)

    expected = [answer(sdk, number, tokens) for number in range(PROMPTS)]
    answered, over = Answered(), threading.Event()
    with ThreadPoolExecutor(CLIENTS) as threads:
        answered.clients = [threads.submit(keep_asking, client) for client in range(CLIENTS)]
        try:
            yield answered
        finally:
            over.set()
    answered.raise_failure()


class Chaos(contextlib.ExitStack):
    """A server with workers of its own, which guests join. Each strike waits until the pool is whole."""

    def __init__(self, model, link, seed, workers=2, stall_timeout=2):
        super().__init__()
        self.rng, self.spared, self._guests, self._workers = random.Random(seed), set(), [], workers
        self._listen = f"127.0.0.1:{free_port()}"
        self._arguments = model, f"--link={link}", "--threads=1", f"--listen={self._listen}"
        self._arguments += f"--workers={workers}", f"--stall-timeout={stall_timeout}"

    def __enter__(self):
        super().__enter__()
        self.server = self.enter_context(Server(*self._arguments))
        self.push(self._explain)
        return self

    def _explain(self, failure, *_):
        if failure:
            events = [line for line in self.server.output.splitlines() if "status=200" not in line]
            print(*events[-300:], sep="\n")

    def cluster(self):
        return self.server.http.get("/v1/cluster").json()

    def whole(self, without=()):
        """The workers' pids, if all are ready and hold each expert once between them."""
        time.sleep(0.1)  # each look wakes every process
        cluster = self.cluster()
        workers = cluster.get("workers", [])
        ready = [one for one in workers if one["state"] == "ready" and one["pid"] not in without]
        settled = len(ready) == len(workers) == self._workers + len(self._guests)
        settled = settled and cluster["routers"][0]["pid"] not in without
        return settled and sum(one["experts"] for one in ready) == 16 and [one["pid"] for one in ready]

    def strike(self, answered, *faults):
        """All at once, each on another process. What is frozen stays so until every client has been answered.

        Returns the faults that found a victim.
        """
        pids = [pid for pid in wait_for(self.whole, PATIENCE) if pid not in self.spared]
        self.rng.shuffle(pids)
        router, self._gone = wait_for(lambda: (one := self.server.router()).running and one).pid, []
        self._is_alone = len(faults) == 1
        aims = {}
        for fault in faults:
            victim = router if fault.endswith("router") else pids.pop() if pids else None
            if victim:
                aims.setdefault(victim, "drain" if fault == "join" and len(self._guests) >= 2 else fault)
        self._threads = {pid: busiest_thread(pid) for pid in aims if aims[pid] == "hang"}
        with contextlib.ExitStack() as self._thawing:
            for victim, fault in aims.items():
                getattr(self, f"_{fault}")(victim)
            answered.catch_up()
        wait_for(lambda: self._forget_ended_guests() or self.whole(without=self._gone), PATIENCE)
        return list(aims.values())

    def dismiss_guests(self):
        self._is_alone = True
        while self._guests:
            self._drain(self._guests.pop().process.pid)
        wait_for(self.whole, PATIENCE)

    def _forget_ended_guests(self):
        """Nothing replaces them."""
        self._guests = [guest for guest in self._guests if guest.process.poll() is None]

    def _join(self, _):
        self._guests.append(self.enter_context(Command("worker", f"--join={self._listen}", "--threads=1")))

    def _drain(self, pid):
        failovers = self._is_alone and self.server.router().worker_failovers
        psutil.Process(pid).terminate()
        self._gone.append(pid)
        if self._is_alone:
            wait_for(lambda: pid not in [one["pid"] for one in self.cluster()["workers"]], 20)
            assert self.server.router().worker_failovers == failovers

    def _kill(self, pid):
        psutil.Process(pid).kill()
        self._gone.append(pid)

    _kill_router = _kill

    def _freeze(self, pid):
        victim = psutil.Process(pid)
        victim.suspend()
        self._thawing.callback(lambda: alive([victim]) and victim.resume())

    def _hang(self, pid):
        """Whatever its computing thread holds at that moment stays held, be it the interpreter's lock."""
        self._thawing.enter_context(frozen(self._threads[pid]))

    def _hang_router(self, pid):
        self._thawing.enter_context(frozen(pid))
        self._gone.append(pid)
