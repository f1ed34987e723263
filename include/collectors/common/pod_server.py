"""The small server through which cotenant talks to a program in a pod and fetches its files.

It listens on the pod's own loopback, so the only way in is a Kubernetes port-forward, which the
cluster's RBAC guards.
"""

import contextlib
import hashlib
import json
import signal
import sys
from collections.abc import Callable, Generator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Message = dict[str, Any]
# A stream of findings, which a program yields as it works.
Facts = Generator[Message, None, None]
Action = Callable[[Message], Message | bytes | None]

CHUNK_BYTES = 1024 * 1024


class Outbox:
    """A pod's folder of finished files, which cotenant lists with checksums and downloads."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.root.mkdir(parents=True, exist_ok=True)

    def listing(self, request: Message) -> Message:
        """Return the name, size and SHA-256 of every file under the requested folder."""
        files = sorted(
            path for path in self._inside(request["folder"]).rglob("*") if path.is_file()
        )
        return {"files": [self.describe(path) for path in files]}

    def describe(self, path: Path) -> Message:
        """Return a file's name within the outbox, its size in bytes and its SHA-256."""
        digest, size = hashlib.sha256(), 0
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                digest.update(chunk)
                size += len(chunk)
        return {
            "name": str(path.relative_to(self.root)),
            "size": size,
            "sha256": digest.hexdigest(),
        }

    def read(self, request: Message) -> bytes:
        """Return up to `CHUNK_BYTES` of the requested file, from the requested offset."""
        with self._inside(request["name"]).open("rb") as file:
            file.seek(request["offset"])
            return file.read(CHUNK_BYTES)

    def _inside(self, name: str) -> Path:
        path = (self.root / name).resolve()
        if not path.is_relative_to(self.root):
            raise ValueError(f"{name} is outside the outbox")
        return path


def make_server(port: int, outbox: Outbox, actions: Mapping[str, Action]) -> ThreadingHTTPServer:
    """Return a server on which `POST /NAME` calls the action NAME with the JSON body."""
    routes: dict[str, Action] = {"list": outbox.listing, "read": outbox.read, **actions}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            # A port-forward normally ends with a connection reset.
            with contextlib.suppress(ConnectionError):
                super().handle()

        def do_POST(self) -> None:
            try:
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, answer = 200, routes[self.path.lstrip("/")](request)
            except Exception as error:  # noqa: BLE001 - the caller reports it, with its cause.
                status, answer = 500, f"{type(error).__name__}: {error}".encode()
            body = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
            """Log nothing, since a line for each chunk would bury the program's own log."""

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def serve(port: int, outbox: Outbox, actions: Mapping[str, Action]) -> None:
    """Answer requests until the process gets SIGTERM."""
    # A container's first process ignores SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    make_server(port, outbox, actions).serve_forever(poll_interval=5)
