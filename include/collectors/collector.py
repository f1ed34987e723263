"""Samples its sources at a steady rate, and hands the samples over in sealed batches."""

import json
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from cpu_source import CpuSource
from pod_server import Message, Outbox, serve
from sources import Missing, Reading, Source

SOURCES: dict[str, Callable[..., Source]] = {"cpu": CpuSource}


class Collector:
    def __init__(self, sources: Sequence[Source], outbox: Outbox) -> None:
        self._sources, self._outbox = sources, outbox
        self._lock = threading.Lock()
        self._unsealed: list[str] = []
        self._batches: list[Message] = []

    def sample(self) -> None:
        time_ns = time.time_ns()
        for source in self._sources:
            try:
                for reading in source.sample():
                    with self._lock:
                        self._unsealed.append(_line(time_ns, reading))
            except Exception:  # noqa: BLE001 - one source's failure must not stop the others.
                traceback.print_exc()

    def sample_forever(self, period_s: float) -> None:
        while True:
            self.sample()
            time.sleep(period_s - time.monotonic() % period_s)

    def describe(self, _: Message) -> Message:
        return {key: value for source in self._sources for key, value in source.describe().items()}

    def seal(self, _: Message) -> Message:
        """Lists every batch so far, so that a caller who missed an answer loses nothing."""
        with self._lock:
            if self._unsealed:
                path = self._outbox.root / f"samples-{len(self._batches) + 1:05}.jsonl"
                path.write_text("".join(self._unsealed))
                self._unsealed = []
                self._batches.append(self._outbox.describe(path))
            return {"files": list(self._batches)}


def _line(time_ns: int, reading: Reading) -> str:
    values, missing = {}, {}
    for name, value in reading.values.items():
        if isinstance(value, Missing):
            missing[name] = value.reason
        elif not math.isfinite(value) or value < 0:
            missing[name] = f"impossible reading: {value}"
        else:
            values[name] = round(value, 4)
    sample = {"time_ns": time_ns, "device": reading.device, "tenant": reading.tenant}
    return json.dumps(sample | {"values": values, "missing": missing}) + "\n"


def main(settings: Message) -> None:
    outbox = Outbox(Path(settings["folder"]))
    sources = [SOURCES[name](**options) for name, options in settings["sources"].items()]
    collector = Collector(sources, outbox)
    period_s = settings["period_s"]
    threading.Thread(target=collector.sample_forever, args=(period_s,), daemon=True).start()
    serve(settings["port"], outbox, {"describe": collector.describe, "seal": collector.seal})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
