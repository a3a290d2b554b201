"""A proxy on loopback that passes requests to the server unchanged, and keeps each exchange."""

import contextlib
import http.client
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_HOP_HEADERS = {"connection", "transfer-encoding"}


@dataclass
class Exchange:
    method: str
    path: str
    request: str
    status: int = 0
    ignored: str = ""  # the fields that the server did not know
    reply: str = ""

    @property
    def overflowed(self) -> bool:
        return self.status == 400 and "context_length_exceeded" in self.reply

    @property
    def cached_tokens(self) -> int:
        return self._last_count("cached_tokens|cache_read_input_tokens")

    @property
    def prompt_tokens(self) -> int:
        """Anthropic's protocol counts the cached tokens apart."""
        return self._last_count("prompt_tokens|input_tokens") + self._last_count("cache_read_input_tokens")

    def _last_count(self, names: str) -> int:
        return int([0, *re.findall(rf'"(?:{names})": ?(\d+)', self.reply)][-1])


@contextlib.contextmanager
def recording(port: int) -> Iterator[tuple[str, list[Exchange]]]:
    """Yields the proxy's URL, and the exchanges so far."""
    exchanges: list[Exchange] = []

    class Handler(BaseHTTPRequestHandler):
        def forward(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            exchange = Exchange(self.command, self.path, body.decode(errors="replace"))
            exchanges.append(exchange)
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                response = server.getresponse()
                exchange.status = response.status
                exchange.ignored = response.getheader("X-Ignored-Fields", "")
                with contextlib.suppress(ConnectionError):  # a client may leave early
                    self.send_response_only(response.status)
                    for name, value in response.getheaders():
                        if name.lower() not in _HOP_HEADERS:
                            self.send_header(name, value)
                    self.end_headers()
                    while chunk := response.read1():
                        exchange.reply += chunk.decode(errors="replace")
                        self.wfile.write(chunk)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}", exchanges
        finally:
            proxy.shutdown()
