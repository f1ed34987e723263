"""The load pod's program: starts batches of AIPerf when asked, and is their gate."""

import json
import os
import resource
import sys
import threading
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from load_batch import Batch
from load_generator import Starter
from pod_server import Action, Message, Outbox, serve


class LoadAgent:
    def __init__(self, outbox: Outbox, starter: Starter) -> None:
        self._outbox, self._starter = outbox, starter
        self._lock = threading.Lock()
        self._batches: dict[str, Batch] = {}

    def actions(self) -> dict[str, Action]:
        return {
            "describe": lambda _: {"aiperf": version("aiperf")},
            "clock": lambda _: {"time_ns": time.time_ns()},
            "batches": lambda _: {"names": list(self._batches)},
            "start": self._start,
            "schedule": lambda request: self._current.schedule(**request),
            "run_phase": lambda request: {"done": self._current.run_phase(**request)},
            "finish": lambda request: {"done": self._current.finish(**request)},
            "arrive": lambda request: self._current.arrive(**request),
            "leave": lambda request: self._current.leave(**request),
        }

    @property
    def _current(self) -> Batch:
        with self._lock:
            return next(reversed(self._batches.values()))

    def _start(self, request: Message) -> None:
        name = request["batch"]
        with self._lock:
            if name not in self._batches:
                folder = self._outbox.root / name
                self._batches[name] = Batch(
                    request["configs"], request.get("files", {}), folder, self._starter
                )


def main(settings: Message) -> None:
    if settings["cores"]:
        os.sched_setaffinity(0, settings["cores"])
    # An open loop has a connection for each request that waits.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    outbox = Outbox(Path(settings["folder"]))
    starter = Starter(settings.get("tokenizers", []), settings["port"])
    serve(settings["port"], outbox, LoadAgent(outbox, starter).actions())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
