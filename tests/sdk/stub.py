"""A loopback server whose answers a test writes, for what a real one will not do on demand."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def chunk(text):
    choice = {"index": 0, "text": text, "finish_reason": "stop", "logprobs": None}
    return {"id": "a", "model": "m", "choices": [choice]}


def events(*payloads):
    """Each is an object, or a string to send as it is."""
    texts = (one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in payloads)
    return "".join(f"data: {text}\r\n\r\n" for text in texts)


def echo(body):
    """Answers with the prompt."""
    answer = chunk(body["prompt"])
    return 200, {}, events(answer, "[DONE]") if body.get("stream") else json.dumps(answer)


def refusal(status, retry_after=None):
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return status, headers, json.dumps({"error": {"message": "not now"}})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        status, headers, text = self.server.answer(body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Stub(ThreadingHTTPServer):
    """`answer` maps a request's body to a status, headers and a text. `requests` lists the bodies."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = echo
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def first(self, *answers):
        """These answers, and then echoes."""
        left = list(answers)
        self.answer = lambda body: left.pop(0) if left else echo(body)
