"""A fake chat server that fails or hangs on demand, which a real server cannot be made to do."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def most_at_once(spans_ns):
    """Return the largest number of (start, end) spans that overlap at one time."""
    return max(sum(start <= at < end for start, end in spans_ns) for at, _ in spans_ns)


class Queue:
    """A queue that serves one request at a time, even if the request's client has disconnected."""

    def __init__(self, service_s):
        self._service_s, self._free_s, self._lock = service_s, 0, threading.Lock()

    @property
    def is_empty(self):
        return self._free_s <= time.monotonic()

    def pass_through(self):
        with self._lock:
            done_s = self._free_s = max(self._free_s, time.monotonic()) + self._service_s
        time.sleep(max(0, done_s - time.monotonic()))


class _QuietHandler(BaseHTTPRequestHandler):
    def answer(self, status, content_type, text):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _stream_in_chunks(handler, chunks, reply_s):
    handler.protocol_version = "HTTP/1.1"
    handler.send_response(200)
    handler.send_header("Content-Type", "text/event-stream")
    handler.send_header("Transfer-Encoding", "chunked")
    handler.end_headers()
    events = [json.dumps({"object": "chat.completion.chunk", **each}) for each in chunks]
    texts = [f"data: {each}\n\n" for each in (*events, "[DONE]")]
    framed = [f"{len(each):x}\r\n{each}\r\n" for each in (*texts, "")]
    for packet in (*framed[:-4], "".join(framed[-4:])):
        time.sleep(reply_s / len(chunks))
        handler.wfile.write(packet.encode())


def stub_server(
    fails=lambda count: False, tokens=None, hangs=False, reply_s=0.6, queue_s=0, first_s=0
):
    """Return a context manager that runs a fake OpenAI-style chat server and yields it.

    Each request first takes `queue_s` in `server.queue`, and then `first_s` in parallel with the
    others. A test may change `server.hangs` and `server.word` while the server runs.

    `server.bodies` holds every request, and `server.spans_ns` the start and end of each streamed
    reply. With `server.ends_at_once`, the last token and the end of a chunked body are sent in one
    packet, as llama.cpp often does.
    """

    class Handler(_QuietHandler):
        def do_GET(self):
            self.answer(200, "application/json", "{}")

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.bodies.append(body)
            if server.hangs:
                server.hung = True
                self.rfile.read(1)
            elif fails(len(server.bodies)):
                self.answer(500, "application/json", '{"error": "out of order"}')
            else:
                began_ns = time.time_ns()
                server.queue.pass_through()
                time.sleep(first_s)
                with suppress(ConnectionError):
                    self.complete(body, began_ns)

        def complete(self, body, began_ns):
            asked = body.get("max_completion_tokens") or body["max_tokens"]
            count = asked if tokens is None else tokens
            usage = {"prompt_tokens": 9, "completion_tokens": count, "total_tokens": 9 + count}
            if not body.get("stream"):
                return self.answer(200, "application/json", json.dumps({"usage": usage}))
            word = {"choices": [{"index": 0, "delta": {"content": server.word}}]}
            chunks = [*[word] * count, {"choices": [], "usage": usage}]
            if server.ends_at_once:
                return _stream_in_chunks(self, chunks, reply_s)
            self.answer(200, "text/event-stream", "")
            for chunk in chunks:
                time.sleep(reply_s / (count + 1))
                event = json.dumps({"object": "chat.completion.chunk", **chunk})
                self.wfile.write(f"data: {event}\n\n".encode())
            server.spans_ns.append((began_ns, time.time_ns()))
            self.wfile.write(b"data: [DONE]\n\n")
            return None

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.bodies, server.hangs, server.hung, server.word = [], hangs, False, "word "
    server.queue, server.spans_ns, server.ends_at_once = Queue(queue_s), [], False
    server.socket.listen(1024)
    return serving(server)
