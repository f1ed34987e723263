"""One AIPerf for each tenant, led through the same phases in step."""

import json
import os
import threading
import time
from collections import defaultdict
from pathlib import Path

from busy_meter import BusyMeter
from load_generator import RECORDS_FILE, Generator, Starter
from pod_server import Message

# For the phases that a search turns out not to need.
_NOTHING_TO_SEND: Message = {"duration_s": 0, "due_s": [], "prompts": []}


class Batch:
    """A phase starts when every AIPerf waits for it and cotenant has asked for it."""

    def __init__(
        self, configs: dict[str, Message], files: Message, folder: Path, starter: Starter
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
        # Workers that share a core would only wait for each other.
        most_workers = max(1, len(os.sched_getaffinity(0)) // len(configs))
        self._generators = {
            tenant: Generator(tenant, config, files.get(tenant, {}), folder, starter, most_workers)
            for tenant, config in configs.items()
        }

    def schedule(self, phase: str, schedules: Message) -> None:
        self._schedules[phase] = schedules

    def arrive(
        self, tenant: str, phase: str, duration_s: float | None, root_pid: int
    ) -> Message | None:
        """Returns the tenant's schedule, if the phase has one."""
        meter = self._meters[tenant] = BusyMeter(root_pid)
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
        meter.start(schedule["duration_s"] if schedule else duration_s)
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
        generator = self._generators[tenant]
        (folder / RECORDS_FILE).write_bytes(generator.take_records(phase, completed))
        account["generator"] |= generator.take_delays(phase, account["sent"]) | {
            "workers": generator.workers,
            "throttled_pct": self._meters[tenant].throttled_pct,
        }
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
        while any(generator.exit_code() is None for generator in self._generators.values()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def _require_alive(self) -> None:
        for tenant, generator in self._generators.items():
            if (code := generator.exit_code()) is not None:
                raise RuntimeError(
                    f"the AIPerf of {tenant} ended early, with {code}:\n{generator.last_words()}"
                )
