"""Strikes a server's processes at random while clients check every answer."""

import contextlib
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.servers import Command, Server, free_port
from tests.support.waiting import wait_for

OPTIONS = {"ignore_eos": True, "seed": 1, "n": 2, "logprobs": 1, "echo": True, "return_token_ids": True}
CLIENTS, PROMPTS = 3, 6


def answer(sdk, number, tokens=40):
    """All of a streamed answer that no fault may change."""
    prompt = random.Random(number).choices(range(5, 250), k=30)
    chunks = list(sdk.complete_stream(prompt, max_tokens=tokens, **OPTIONS))
    parts = [choice for chunk in chunks for choice in chunk.choices]
    return sorted(parts, key=lambda choice: choice.index), chunks[-1].usage.completion_tokens


@contextlib.contextmanager
def traffic(sdk, pause=0.05):
    """Gives the list of the answers so far. Its end raises if any failed or changed."""

    def keep_asking(client):
        while not over.wait(pause):
            number = (client + len(answered)) % PROMPTS
            assert answer(sdk, number) == expected[number]
            answered.append(number)

    expected, answered, over = [answer(sdk, number) for number in range(PROMPTS)], [], threading.Event()
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(keep_asking, client) for client in range(CLIENTS)]
        try:
            yield answered
        finally:
            over.set()
        for client in clients:
            client.result()


class Chaos(contextlib.ExitStack):
    """A server with two workers of its own, which guests join. Each fault waits until the pool is whole."""

    def __init__(self, model, link, seed):
        super().__init__()
        self.rng, self.spared, self._guests = random.Random(seed), set(), []
        self._listen = f"127.0.0.1:{free_port()}"
        self._arguments = model, f"--link={link}", "--threads=1", f"--listen={self._listen}"

    def __enter__(self):
        super().__enter__()
        self.server = self.enter_context(Server(*self._arguments))
        return self

    def cluster(self):
        return self.server.http.get("/v1/cluster").json()

    def whole(self, without=()):
        """The workers' pids, if all are ready and hold each expert once between them."""
        workers = self.cluster().get("workers", [])
        ready = [one for one in workers if one["state"] == "ready" and one["pid"] not in without]
        settled = len(ready) == len(workers) == 2 + len(self._guests)
        return settled and sum(one["experts"] for one in ready) == 16 and [one["pid"] for one in ready]

    def strike(self, fault):
        pids = wait_for(self.whole)
        wait_for(lambda: self.server.router().running)
        gone = getattr(self, f"_{fault}")([pid for pid in pids if pid not in self.spared])
        self._guests = [guest for guest in self._guests if guest.process.pid not in gone]
        wait_for(lambda: self.whole(without=gone))

    def dismiss_guests(self):
        while self._guests:
            self._drain([self._guests.pop().process.pid])
        wait_for(self.whole)

    def _join(self, pids):
        if len(self._guests) == 2:
            return self._drain([self._guests[0].process.pid])
        self._guests.append(self.enter_context(Command("worker", f"--join={self._listen}", "--threads=1")))
        return []

    def _drain(self, pids):
        failovers, victim = self.server.router().worker_failovers, psutil.Process(self.rng.choice(pids))
        victim.terminate()
        wait_for(lambda: victim.pid not in [one["pid"] for one in self.cluster()["workers"]], 20)
        assert self.server.router().worker_failovers == failovers
        return [victim.pid]

    def _kill(self, pids):
        return self._kill_all([self.rng.choice(pids)])

    def _kill_all(self, pids):
        for pid in pids:
            psutil.Process(pid).kill()
        return pids

    def _freeze(self, pids):
        victim = psutil.Process(self.rng.choice(pids))
        victim.send_signal(signal.SIGSTOP)
        wait_for(lambda: not self.whole())
        time.sleep(self.rng.random())
        victim.send_signal(signal.SIGCONT)
        return []

    def _kill_router(self, pids):
        router = self.server.router().pid
        psutil.Process(router).kill()
        wait_for(lambda: [one for one in self.cluster().get("routers", []) if one["pid"] != router])
        return []
