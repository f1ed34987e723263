"""One AIPerf for each tenant, led through the same phases in step."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

from busy_meter import BusyMeter
from pod_server import Message

RECORDS_FILE = "profile_export.jsonl"
# How long a phase's last records may take to reach AIPerf's file.
_RECORDS_WAIT_S = 30
# For the phases that a search turns out not to need.
_NOTHING_TO_SEND: Message = {"duration_s": 0, "due_s": [], "prompts": []}
_AIPERF_ENV = {
    # Records are to be written as they come, not in hundreds.
    "AIPERF_RECORD_EXPORT_BATCH_SIZE": "1",
    # Long prompts take minutes to make. The caller has a limit of its own.
    "AIPERF_DATASET_CONFIGURATION_TIMEOUT": "36000",
    "AIPERF_SERVICE_PROFILE_CONFIGURE_TIMEOUT": "36000",
}


class Generator:
    """One tenant's AIPerf process, and the records that it has written so far."""

    def __init__(self, tenant: str, files: dict[str, str], folder: Path, gate_port: int) -> None:
        self._folder = folder
        self._offset = 0
        self._by_phase: dict[str, list[bytes]] = defaultdict(list)
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        launcher = Path(__file__).with_name("gated_aiperf.py")
        gate = {"COTENANT_GATE_PORT": str(gate_port), "COTENANT_TENANT": tenant}
        with (folder / "console.log").open("wb") as console:
            self.process = subprocess.Popen(
                [sys.executable, launcher, "profile", "--config", "config.json"],
                cwd=folder,
                env=os.environ | _AIPERF_ENV | gate,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )

    def take_records(self, phase: str, expected: int) -> bytes:
        """Gives up waiting in the end: the shortfall then shows against the count sent."""
        deadline = time.monotonic() + _RECORDS_WAIT_S
        self._read_new_lines(phase)
        while len(self._by_phase[phase]) < expected and time.monotonic() < deadline:
            time.sleep(0.02)
            self._read_new_lines(phase)
        return b"".join(self._by_phase.pop(phase))

    def last_words(self) -> str:
        return (self._folder / "console.log").read_text(errors="replace")[-3000:]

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


class Batch:
    """A phase starts when every AIPerf waits for it and cotenant has asked for it."""

    def __init__(
        self, configs: dict[str, Message], files: Message, folder: Path, gate_port: int
    ) -> None:
        self._folder = folder
        self._changed = threading.Condition()
        # The folder for the files of each phase that has been asked for.
        self._asked: dict[str, str] = {}
        self._schedules: dict[str, Message] = {}
        self._meters: dict[str, BusyMeter] = {}
        self._is_finishing = False
        self._arrived: dict[str, set[str]] = defaultdict(set)
        self._left: dict[str, set[str]] = defaultdict(set)
        self._sealed: dict[str, set[str]] = defaultdict(set)
        self._tenants = set(configs)
        self._generators = {
            tenant: Generator(
                tenant,
                {"config.json": json.dumps(config, indent=2), **files.get(tenant, {})},
                folder / "export" / tenant,
                gate_port,
            )
            for tenant, config in configs.items()
        }

    def schedule(self, phase: str, schedules: Message) -> None:
        self._schedules[phase] = schedules

    def arrive(
        self, tenant: str, phase: str, duration_s: float | None, timer_pid: int
    ) -> Message | None:
        """Returns the tenant's schedule, if the phase has one."""
        meter = self._meters[tenant] = BusyMeter(self._generators[tenant].process.pid)
        with self._changed:
            self._arrived[phase].add(tenant)
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: (
                    self._is_finishing
                    or (phase in self._asked and self._arrived[phase] == self._tenants)
                )
            )
        if phase not in self._asked:
            return _NOTHING_TO_SEND
        schedule: Message | None = self._schedules.get(phase, {}).get(tenant)
        if schedule:
            meter.start(schedule["duration_s"], None)
        else:
            # A closed loop's timer ticks as fast as it is told to, with or without work.
            meter.start(duration_s, timer_pid)
        return schedule

    def leave(self, tenant: str, phase: str, account: Message, completed: int) -> None:
        if phase not in self._asked:
            return
        account["busy_pct"] = self._meters[tenant].busy_pct()
        # Held until all have ended, or an early one's export would slow the others' last requests.
        with self._changed:
            self._left[phase].add(tenant)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._left[phase] == self._tenants)
        folder = self._folder / "phases" / self._asked[phase] / tenant
        folder.mkdir(parents=True)
        (folder / RECORDS_FILE).write_bytes(self._generators[tenant].take_records(phase, completed))
        (folder / "phase.json").write_text(json.dumps(account))
        with self._changed:
            self._sealed[phase].add(tenant)
            self._changed.notify_all()

    def run_phase(self, phase: str, folder: str, wait_s: float) -> bool:
        """Whether the phase's files are ready. Asking again is harmless."""
        deadline = time.monotonic() + wait_s
        with self._changed:
            self._asked[phase] = folder
            self._changed.notify_all()
            while not self._changed.wait_for(lambda: self._sealed[phase] == self._tenants, 1):
                self._require_alive()
                if time.monotonic() > deadline:
                    return False
        return True

    def finish(self, wait_s: float) -> bool:
        """Whether every AIPerf has written its export and ended. Exit codes say nothing."""
        with self._changed:
            self._is_finishing = True
            self._changed.notify_all()
        deadline = time.monotonic() + wait_s
        try:
            for generator in self._generators.values():
                generator.process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return False
        return True

    def _require_alive(self) -> None:
        for tenant, generator in self._generators.items():
            if (code := generator.process.poll()) is not None:
                raise RuntimeError(
                    f"the AIPerf of {tenant} ended early, with {code}:\n{generator.last_words()}"
                )
