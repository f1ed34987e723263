"""Leads the process that commits a fault, and keeps the facts that prove it."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from pod_server import Action, Message

_STOP_LIMIT_S = 20
# A hog does not outlast a caller who has died.
_HOG_LIMIT_S = 900


class Offender:
    def __init__(self, settings: Message) -> None:
        self._fault = settings["fault"]
        self._facts: Message = {}
        self._lock = threading.Lock()
        # A pipe of its own, since drivers and sharing layers write to the standard ones.
        reader, writer = os.pipe()
        program = Path(__file__).with_name("offender_process.py")
        self._process = subprocess.Popen(
            [sys.executable, program, json.dumps(settings), str(writer)],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[writer],
            # Each thread would otherwise reserve 64 MiB, out of a capped address space.
            env=os.environ | {"MALLOC_ARENA_MAX": "1"},
        )
        os.close(writer)
        self._listener = threading.Thread(target=self._listen, args=(reader,), daemon=True)
        self._listener.start()

    def actions(self) -> dict[str, Action]:
        return {"state": self.state, "inject": self.inject, "stop": self.stop}

    def state(self, _: Message) -> Message:
        with self._lock:
            return self._facts | {"now_ns": time.time_ns()}

    def inject(self, request: Message) -> Message:
        with self._lock, contextlib.suppress(BrokenPipeError):
            if "injected_ns" not in self._facts and self._process.stdin:
                self._facts["injected_ns"] = time.time_ns()
                timer = threading.Timer(_HOG_LIMIT_S, self.stop, [request])
                timer.daemon = True
                timer.start()
                self._process.stdin.write(b"\n")
        return self.state(request)

    def stop(self, request: Message) -> Message:
        with self._lock:
            self._facts.setdefault("stopped_ns", time.time_ns())
            if self._process.stdin:
                self._process.stdin.close()
        self._listener.join(_STOP_LIMIT_S)
        return self.state(request)

    def _listen(self, reader: int) -> None:
        with os.fdopen(reader) as lines:
            for line in lines:
                with self._lock:
                    self._note(json.loads(line))
        exit_code = self._process.wait()
        with self._lock:
            self._facts |= {"exit_code": exit_code, "ended_ns": time.time_ns()}

    def _note(self, facts: Message) -> None:
        self._facts |= facts
        if facts.get("busy"):
            self._facts.setdefault("busy_ns", time.time_ns())
            if self._fault == "kill_busy" and "killed_ns" not in self._facts:
                self._process.kill()
                self._facts["killed_ns"] = time.time_ns()
