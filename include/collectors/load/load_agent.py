"""The load pod's program: it runs one AIPerf for each tenant, and keeps their phases in step.

cotenant asks the agent for each phase. Each AIPerf waits at the agent before and after a phase,
which is called the gate. The agent also measures whether an AIPerf was short of CPU.
"""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil
from pod_server import Action, Message, Outbox, serve

# The schedule of a phase that a rate search turns out not to need.
_NOTHING_TO_SEND: Message = {"duration_s": 0, "due_s": [], "prompts": []}

RECORDS_FILE = "profile_export.jsonl"
# How long to wait for a phase's last records once AIPerf's file has stopped growing.
_RECORDS_WAIT_S = 30
# The delays of a request, in the order in which `timed_aiperf.py` writes them.
_DELAYS = ("read_lag_ms", "ttft_error_ms", "run_queue_wait_ms")
_AIPERF_ENV = {
    # Write each record as it comes, and not in batches of hundreds.
    "AIPERF_RECORD_EXPORT_BATCH_SIZE": "1",
    # Long prompts take minutes to make. The caller has a limit of its own.
    "AIPERF_DATASET_CONFIGURATION_TIMEOUT": "36000",
    "AIPERF_SERVICE_PROFILE_CONFIGURE_TIMEOUT": "36000",
}


def main(settings: Message, serve: Callable[..., None] = serve) -> None:
    if settings["cores"]:
        os.sched_setaffinity(0, settings["cores"])
    # An open loop has a connection for each request that waits.
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    outbox = Outbox(Path(settings["folder"]))
    starter = Starter(settings.get("tokenizers", []), settings["port"])
    serve(settings["port"], outbox, LoadAgent(outbox, starter).actions())


class LoadAgent:
    """The load pod's HTTP actions.

    AIPerf calls `arrive` and `leave` around each phase, and the `load` task calls the others.
    """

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


class Batch:
    """A set of AIPerf processes, one for each tenant, that run the same load phases together.

    A phase starts when every AIPerf waits for it and cotenant has asked for it.
    """

    def __init__(
        self, configs: dict[str, Message], files: Message, folder: Path, starter: Starter
    ) -> None:
        self._folder = folder
        self._changed = threading.Condition()
        # The folder for the files of each phase that has been asked for.
        self._requested: dict[str, str] = {}
        self._schedules: dict[str, Message] = {}
        self._meters: dict[str, BusyMeter] = {}
        self._is_finishing = False
        self._arrived: dict[str, set[str]] = defaultdict(set)
        self._left: dict[str, set[str]] = defaultdict(set)
        self._sealed: dict[str, set[str]] = defaultdict(set)
        self._tenants = set(configs)
        # Workers that share a core would only wait for each other.
        max_workers = max(1, len(os.sched_getaffinity(0)) // len(configs))
        self._generators = {
            tenant: TenantAiperf(
                tenant, config, files.get(tenant, {}), folder, starter, max_workers
            )
            for tenant, config in configs.items()
        }

    def schedule(self, phase: str, schedules: Message) -> None:
        """Store the times at which each tenant's requests are to be sent in an open-loop phase."""
        self._schedules[phase] = schedules

    def arrive(
        self, tenant: str, phase: str, duration_s: float | None, root_pid: int
    ) -> Message | None:
        """Hold a tenant's AIPerf until the phase starts, and return its schedule if it has one."""
        meter = self._meters[tenant] = BusyMeter(root_pid)
        with self._changed:
            self._arrived[phase].add(tenant)
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: (
                    self._is_finishing
                    or (phase in self._requested and self._arrived[phase] == self._tenants)
                )
            )
        if phase not in self._requested:
            return _NOTHING_TO_SEND
        schedule: Message | None = self._schedules.get(phase, {}).get(tenant)
        meter.start(schedule["duration_s"] if schedule else duration_s)
        return schedule

    def leave(self, tenant: str, phase: str, account: Message, completed: int) -> None:
        """Hold a tenant's AIPerf until all have ended the phase, and then write its files."""
        if phase not in self._requested:
            return
        account["busy_pct"] = self._meters[tenant].busy_pct()
        # Without this wait, an early AIPerf's export would slow the others' last requests.
        with self._changed:
            self._left[phase].add(tenant)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._left[phase] == self._tenants)
        folder = self._folder / "phases" / self._requested[phase] / tenant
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
        """Let a phase start, and tell whether its files are ready within `wait_s`.

        Calling this again is harmless.
        """
        deadline = time.monotonic() + wait_s
        with self._changed:
            self._requested[phase] = folder
            self._changed.notify_all()
            while not self._changed.wait_for(lambda: self._sealed[phase] == self._tenants, 1):
                self._require_alive()
                if time.monotonic() > deadline:
                    return False
        return True

    def finish(self, wait_s: float) -> bool:
        """Skip the remaining phases, and tell whether every AIPerf has ended within `wait_s`.

        AIPerf writes its export before it ends. Its exit code is ignored, since it says nothing
        about the results.
        """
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
                    f"the AIPerf of {tenant} ended early, with {code}:\n{generator.console_tail()}"
                )


class Starter:
    """Runs `aiperf_starter.py`, a preloaded process that forks a new AIPerf on request."""

    def __init__(self, tokenizers: list[Message], gate_port: int) -> None:
        self._gate_port = gate_port
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("aiperf_starter.py"), json.dumps(tokenizers)],
            env=os.environ | _AIPERF_ENV,
            stdin=subprocess.PIPE,
            text=True,
        )

    def launch(self, **request: object) -> None:
        """Ask for a new AIPerf. The request waits in a pipe until the starter is ready."""
        if (code := self.process.poll()) is not None:
            raise RuntimeError(f"AIPerf could not be loaded (exit {code}); see the load pod's log")
        message = json.dumps(request | {"gate_port": self._gate_port})
        print(message, file=self.process.stdin, flush=True)


class TenantAiperf:
    """One tenant's AIPerf, which the agent follows through the files that it writes."""

    def __init__(
        self,
        tenant: str,
        config: Message,
        files: dict[str, str],
        folder: Path,
        starter: Starter,
        max_workers: int,
    ) -> None:
        runtime = config["benchmark"]["runtime"]
        for service in ("workers", "record_processors"):
            runtime[service] = min(runtime[service], max_workers)
        self.workers: int = runtime["workers"]
        self._delays_file = folder / f"{tenant}.delays"
        self._folder, self._starter = folder / "export" / tenant, starter
        self._exit_file = folder / f"{tenant}.exit"
        self._offset = 0
        self._by_phase: dict[str, list[bytes]] = defaultdict(list)
        self._folder.mkdir(parents=True)
        base_files = {"config.json": json.dumps(config, indent=2), "console.log": ""}
        for name, text in (base_files | files).items():
            (self._folder / name).write_text(text)
        starter.launch(
            tenant=tenant,
            folder=str(self._folder),
            exit_file=str(self._exit_file),
            delays_file=str(self._delays_file),
            tokenizer=config["benchmark"]["tokenizer"],
        )

    def exit_code(self) -> int | None:
        """Return AIPerf's exit code, or None if it is running or has yet to start."""
        text = self._exit_file.read_text() if self._exit_file.exists() else ""
        return int(text) if text else self._starter.process.poll()

    def take_records(self, phase: str, expected: int) -> bytes:
        """Wait for `expected` records of a phase, and return their lines.

        If the file stops growing, fewer are returned, and the shortfall shows against the count of
        requests sent.
        """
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
        """Return the load generator's own delays in a phase, and empty the file that logs them.

        Each kind of delay is a list of milliseconds, indexed by request number.
        """
        lists: Message = {name: [None] * sent for name in _DELAYS}
        with self._delays_file.open("r+") as file:
            for line_phase, number, *values in map(json.loads, file):
                if line_phase == phase and number < sent:
                    for name, value in zip(_DELAYS, values, strict=True):
                        lists[name][number] = value
            file.truncate(0)
        return lists

    def console_tail(self) -> str:
        tail = (self._folder / "console.log").read_text(errors="replace")[-3000:]
        return tail or "It printed nothing; see the load pod's log."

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
                    # Pass a malformed line on, so that the reader reports it with its file and
                    # line.
                    phase = current_phase
                self._by_phase[phase].append(line)


class BusyMeter:
    """Measures the CPU use of an AIPerf's busiest process, and the throttling of its pod."""

    def __init__(self, pid: int) -> None:
        root = psutil.Process(pid)
        self._processes = [root, *root.children(recursive=True)]
        self._ended = threading.Event()
        self._busy_pct: float | None = None
        # This is set by the time `busy_pct` returns.
        self.throttled_pct: float | None = None

    def start(self, for_s: float | None) -> None:
        """Start measuring CPU use in a thread, for at most `for_s` seconds.

        The limit leaves out the wait for the last replies, which would lower the result.
        """
        self._thread = threading.Thread(target=self._watch, args=(for_s,), daemon=True)
        self._thread.start()

    def busy_pct(self) -> float | None:
        """Stop measuring, and return the busiest process's use in percent of one core."""
        self._ended.set()
        self._thread.join()
        return self._busy_pct

    def _watch(self, for_s: float | None) -> None:
        start_s, before, periods = time.monotonic(), self._cpu_s(), read_periods()
        self._ended.wait(for_s)
        after, elapsed_s = self._cpu_s(), time.monotonic() - start_s
        used = [after[pid] - before[pid] for pid in after.keys() & before]
        self._busy_pct = round(100 * max(used) / elapsed_s, 1) if used else None
        if periods and (now := read_periods()):
            self.throttled_pct = now.throttled_pct_since(periods)

    def _cpu_s(self) -> dict[int, float]:
        used = {}
        for process in self._processes:
            with suppress(psutil.Error):
                times = process.cpu_times()
                used[process.pid] = times.user + times.system
        return used


class Periods(NamedTuple):
    """A cgroup's counts of scheduler periods: those under a CPU limit, and those that hit it."""

    limited: int
    throttled: int

    def throttled_pct_since(self, earlier: Periods) -> float:
        limited = self.limited - earlier.limited
        return round(100 * (self.throttled - earlier.throttled) / limited, 1) if limited else 0.0


def read_periods(root: Path = Path("/")) -> Periods | None:
    """Return the CPU throttling counters of this process's cgroup, or None if unreadable."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return None
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        # A container sees either the whole hierarchy or its own cgroup alone.
        for file in (mount / path.lstrip("/") / "cpu.stat", mount / "cpu.stat"):
            try:
                counts = dict(line.split() for line in file.read_text().splitlines())
            except OSError:
                continue
            return Periods(int(counts.get("nr_periods", 0)), int(counts.get("nr_throttled", 0)))
    return None


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
