"""A chat server without a limit of capacity, which logs its own timings.

`main` takes the name of the log. A request's path says how to answer: /TTFT_MS/GAP_MS/... A line of
the log has the times, in Unix nanoseconds, at which the kernel had the request, at which this
program had read it, and at which it wrote each token. It prints its port, and ends with its input.
"""

import gc
import heapq
import json
import random
import re
import select
import socket
import struct
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

SO_TIMESTAMPNS = 35
HEADERS = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"


def event(**fields):
    return f"data: {json.dumps({'object': 'chat.completion.chunk', **fields})}\n\n".encode()


WORD = event(choices=[{"index": 0, "delta": {"content": "word "}}])


def reply(connection, head, body, received_ns, log):
    """Answer one request. Before each token, yield the time at which to resume."""
    read_ns = time.time_ns()
    ttft_ms, gap_ms = map(float, head.split(b"/")[1:3])
    tokens = json.loads(body)["max_tokens"]
    # Vary the TTFT, so that its percentiles differ and can be checked.
    first_ns = read_ns + ttft_ms * random.uniform(0.9, 1.1) * 1e6
    usage = {"prompt_tokens": 9, "completion_tokens": tokens, "total_tokens": 9 + tokens}
    ending, written_ns = event(choices=[], usage=usage) + b"data: [DONE]\n\n", []
    with connection, suppress(ConnectionError):
        connection.sendall(HEADERS)
        for number in range(tokens):
            yield first_ns + number * gap_ms * 1e6
            written_ns.append(time.time_ns())
            connection.sendall(WORD + ending if number == tokens - 1 else WORD)
    print(json.dumps([received_ns, read_ns, written_ns]), file=log, flush=True)


def serve(log):
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    unread, due, order = {}, [], count()

    def go_on(answering):
        if due_ns := next(answering, None):
            heapq.heappush(due, (due_ns, next(order), answering))

    while True:
        wait_s = max(0, (due[0][0] - time.time_ns()) / 1e9) if due else None
        for ready in select.select([sys.stdin, listener, *unread], [], [], wait_s)[0]:
            if ready is sys.stdin:
                return
            if ready is listener:
                unread[listener.accept()[0]] = b""
                continue
            data, stamps, _, _ = ready.recvmsg(1 << 20, 64)
            unread[ready] += data
            head, has_head, body = unread[ready].partition(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
            if has_head and length and len(body) >= int(length[1]):
                del unread[ready]
                seconds, nanoseconds = struct.unpack("ll", stamps[0][2])
                go_on(reply(ready, head, body, seconds * 10**9 + nanoseconds, log))
            elif not data or (has_head and not length):
                del unread[ready]
                ready.close()
        now_ns = time.time_ns()
        while due and due[0][0] <= now_ns:
            go_on(heapq.heappop(due)[2])


def main(log_name):
    gc.disable()
    with Path(log_name).open("w") as log:
        serve(log)
