"""One blocking interface for both clients, so that each test runs against either."""

import asyncio
import inspect
import threading

import httpx

from expertd_client import AsyncClient, AsyncLayer, AsyncStream, Client


class Blocking:
    """Runs an async object's methods on a loop in another thread, and waits for them."""

    def __init__(self, inner, loop):
        self.inner, self.loop = inner, loop

    def _wait(self, awaitable):
        result = asyncio.run_coroutine_threadsafe(awaitable, self.loop).result()
        return Blocking(result, self.loop) if isinstance(result, AsyncStream | AsyncLayer) else result

    def __getattr__(self, name):
        found = getattr(self.inner, "aclose" if name == "close" else name)
        return (lambda *a, **k: self._wait(found(*a, **k))) if inspect.iscoroutinefunction(found) else found

    def __call__(self, *arguments, **options):
        return self._wait(self.inner(*arguments, **options))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._wait(self.inner.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self):
        return self._wait(self.inner.__aenter__())

    def __exit__(self, *exception):
        self._wait(self.inner.__aexit__(*exception))


class Connector:
    """Makes clients of one kind, and closes them."""

    def __init__(self, kind):
        self.kind, self._clients, self._loop = kind, [], asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __call__(self, url=None, *, connections=None, **options):
        if connections:
            transport = httpx.HTTPTransport if self.kind == "sync" else httpx.AsyncHTTPTransport
            options["transport"] = transport(limits=httpx.Limits(max_connections=connections))
        sync = self.kind == "sync"
        client = Client(url, **options) if sync else Blocking(AsyncClient(url, **options), self._loop)
        self._clients.append(client)
        return client

    def close(self):
        for client in self._clients:
            client.close()
        asyncio.run_coroutine_threadsafe(self._loop.shutdown_asyncgens(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
