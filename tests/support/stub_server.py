"""A fake model server that fails or hangs on demand, which a real server cannot be made to do."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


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


def _parse_body(content_type, content):
    """Return a request's JSON, or the fields of its form, in which a file is bytes."""
    if not content_type.startswith("multipart/"):
        return json.loads(content)
    # The standard library's parser would take longer than the reply that a test asks for.
    boundary, fields = content.partition(b"\r\n")[0], {}
    for part in content.split(boundary)[1:-1]:
        head, _, value = part.removesuffix(b"\r\n").partition(b"\r\n\r\n")
        name = re.search(rb' name="(.*?)"', head)[1].decode()
        fields[name] = value if b"filename=" in head else value.decode()
    return fields


def _whole_reply(path, body, dimensions):
    """Return the reply of an embedding, reranking or transcription server, as vLLM words it."""
    if path.endswith("/transcriptions"):
        return {"text": "The harbour was quiet."}
    texts = body.get("documents") or body["input"]
    texts = [texts] if isinstance(texts, str) else texts
    usage = {"prompt_tokens": 9 * len(texts), "total_tokens": 9 * len(texts)}
    if path.endswith("/rerank"):
        results = [{"index": at, "relevance_score": 0.5} for at in range(len(texts))]
        return {"results": results, "usage": usage}
    vector = {"object": "embedding", "embedding": [0.0123456789] * dimensions}
    data = [vector | {"index": at} for at in range(len(texts))]
    return {"object": "list", "data": data, "usage": usage}


def _answer_whole(handler, body, began_ns, reply_s):
    server = handler.server
    text = server.whole_reply or json.dumps(_whole_reply(handler.path, body, server.dimensions))
    time.sleep(reply_s)
    handler.send_response(200)
    handler.send_header("Content-Type", "application/json")
    handler.send_header("Content-Length", str(len(text.encode())))
    handler.end_headers()
    server.spans_ns.append((began_ns, time.time_ns()))
    handler.wfile.write(text.encode())


def stub_job(steps_per_s=20, clock_ahead_s=0):
    """Return a context manager that serves the `/progress` of a job that works at a steady pace.

    From the step `server.halves_at` on, only every second one is done.
    """
    ahead_ns, step_ns = clock_ahead_s * 10**9, round(1e9 / steps_per_s)
    began_ns = time.time_ns() + ahead_ns

    class Handler(_QuietHandler):
        def do_GET(self):
            now_ns = time.time_ns() + ahead_ns
            since_ns = int(parse_qs(urlsplit(self.path).query).get("since_ns", [0])[0])
            last = (now_ns - began_ns) // step_ns
            first = min(max(0, (since_ns - began_ns) // step_ns), last)
            reports = [
                [began_ns + step * step_ns, min(step, (step + server.halves_at) // 2)]
                for step in range(first, last + 1)
            ]
            self.answer(200, "application/json", json.dumps({"now_ns": now_ns, "reports": reports}))

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.halves_at = 10**12
    server.steps_done = lambda: (time.time_ns() + ahead_ns - began_ns) // step_ns
    return serving(server)


def stub_server(
    fails=lambda count: False, tokens=None, hangs=False, reply_s=0.6, queue_s=0, first_s=0
):
    """Return a context manager that runs a fake OpenAI-style server and yields it.

    Each request first takes `queue_s` in `server.queue`, and then `first_s` in parallel with the
    others. A test may change `server.hangs` and `server.word` while the server runs.

    `server.bodies` holds every request, and `server.spans_ns` the start and end of each streamed
    reply. With `server.ends_at_once`, the last token and the end of a chunked body are sent in one
    packet, as llama.cpp often does.

    It also embeds, reranks and transcribes, in `reply_s`. `server.paths` holds each request's path,
    `server.dimensions` is an embedding's length, and `server.whole_reply` replaces those replies.
    """

    class Handler(_QuietHandler):
        def do_GET(self):
            self.answer(200, "application/json", "{}")

        def do_POST(self):
            arrived_ns = time.time_ns()
            content = self.rfile.read(int(self.headers["Content-Length"]))
            body = _parse_body(self.headers.get("Content-Type", ""), content)
            server.paths.append(self.path)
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
                    if self.path.endswith(("/embeddings", "/rerank", "/transcriptions")):
                        _answer_whole(self, body, arrived_ns, reply_s)
                    else:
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
    server.paths, server.dimensions, server.whole_reply = [], 8, None
    server.socket.listen(1024)
    return serving(server)
