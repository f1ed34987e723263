"""A tenant's AIPerf, as the load agent sees it: its start, its records so far, and its end."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from pod_server import Message

RECORDS_FILE = "profile_export.jsonl"
# How long AIPerf's file may stand still while a phase's last records are missing.
_RECORDS_WAIT_S = 30
# In the order in which `timed_aiperf.py` writes them.
_DELAYS = ("read_lag_ms", "ttft_error_ms", "run_queue_wait_ms")
_AIPERF_ENV = {
    # Records are to be written as they come, not in hundreds.
    "AIPERF_RECORD_EXPORT_BATCH_SIZE": "1",
    # Long prompts take minutes to make. The caller has a limit of its own.
    "AIPERF_DATASET_CONFIGURATION_TIMEOUT": "36000",
    "AIPERF_SERVICE_PROFILE_CONFIGURE_TIMEOUT": "36000",
}


class Starter:
    """The process of `aiperf_starter.py`. It takes orders at once, and serves them when ready."""

    def __init__(self, tokenizers: list[Message], gate_port: int) -> None:
        self._gate_port = gate_port
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("aiperf_starter.py"), json.dumps(tokenizers)],
            env=os.environ | _AIPERF_ENV,
            stdin=subprocess.PIPE,
            text=True,
        )

    def order(self, **order: object) -> None:
        if (code := self.process.poll()) is not None:
            raise RuntimeError(f"AIPerf could not be loaded (exit {code}); see the load pod's log")
        message = json.dumps(order | {"gate_port": self._gate_port})
        print(message, file=self.process.stdin, flush=True)


class Generator:
    def __init__(
        self,
        tenant: str,
        config: Message,
        files: dict[str, str],
        folder: Path,
        starter: Starter,
        most_workers: int,
    ) -> None:
        runtime = config["benchmark"]["runtime"]
        for service in ("workers", "record_processors"):
            runtime[service] = min(runtime[service], most_workers)
        self.workers: int = runtime["workers"]
        self._delays_file = folder / f"{tenant}.delays"
        self._folder, self._starter = folder / "export" / tenant, starter
        self._exit_file = folder / f"{tenant}.exit"
        self._offset = 0
        self._by_phase: dict[str, list[bytes]] = defaultdict(list)
        self._folder.mkdir(parents=True)
        own = {"config.json": json.dumps(config, indent=2), "console.log": ""}
        for name, text in (own | files).items():
            (self._folder / name).write_text(text)
        starter.order(
            tenant=tenant,
            folder=str(self._folder),
            exit_file=str(self._exit_file),
            delays_file=str(self._delays_file),
            tokenizer=config["benchmark"]["tokenizer"],
        )

    def exit_code(self) -> int | None:
        """None while it runs, or has yet to start."""
        noted = self._exit_file.read_text() if self._exit_file.exists() else ""
        return int(noted) if noted else self._starter.process.poll()

    def take_records(self, phase: str, expected: int) -> bytes:
        """Gives up waiting in the end: the shortfall then shows against the count sent."""
        deadline = time.monotonic() + _RECORDS_WAIT_S
        self._read_new_lines(phase)
        while len(self._by_phase[phase]) < expected and time.monotonic() < deadline:
            time.sleep(0.02)
            offset = self._offset
            self._read_new_lines(phase)
            if self._offset > offset:
                deadline = time.monotonic() + _RECORDS_WAIT_S
        return b"".join(self._by_phase.pop(phase))

    def take_delays(self, phase: str, sent: int) -> Message:
        """Return what the workers noted of their own delay, as lists by each request's number."""
        lists: Message = {name: [None] * sent for name in _DELAYS}
        with self._delays_file.open("r+") as file:
            for own_phase, number, *values in map(json.loads, file):
                if own_phase == phase and number < sent:
                    for name, value in zip(_DELAYS, values, strict=True):
                        lists[name][number] = value
            file.truncate(0)
        return lists

    def last_words(self) -> str:
        said = (self._folder / "console.log").read_text(errors="replace")[-3000:]
        return said or "It printed nothing; see the load pod's log."

    def _read_new_lines(self, current_phase: str) -> None:
        path = self._folder / RECORDS_FILE
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                try:
                    phase = json.loads(line)["metadata"]["phase_name"]
                except (ValueError, KeyError, TypeError):
                    # Passed on, so that the reader reports it with its file and line.
                    phase = current_phase
                self._by_phase[phase].append(line)
