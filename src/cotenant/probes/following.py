"""Follow one pod of a probe from any task: its state, its log as it grows, and its end.

Each log line is delivered once, and a gap is marked where lines were lost. Lines can be lost
because the kubelet rotates a log, by default at 10 MiB. An attached reader continues into the new
file, but a reader that attaches later gets only the newest file.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from typing import NamedTuple

from kubernetes.client import ApiException

from cotenant.common.errors import CotenantError
from cotenant.kube.client import Cluster
from cotenant.kube.pod_status import (
    container_status,
    fatal_problem,
    termination_of,
    was_lost,
    why_cannot_run,
)
from cotenant.kube.pods import Manifest
from cotenant.probes.parser import LINES_LOST
from cotenant.probes.runner import RunnerConfig
from cotenant.probes.store import StoredLog

MAX_LOG_BYTES = 64 * 2**20
_STAMPED = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)) (.*)", re.DOTALL)
logger = logging.getLogger(__name__)

_LAST_LINES_LIMIT_S = 30


class Line(NamedTuple):
    """One log line, its position in the log, and whether lines were lost just before it."""

    cursor: str
    text: str
    after_gap: bool


class LogStream:
    """Reads a pod's log in a background thread, reconnecting until the pod has ended."""

    def __init__(
        self,
        attach: Callable[[], Iterable[bytes]],
        is_over: Callable[[], bool],
        cursor: str | None = None,
        room_bytes: int = MAX_LOG_BYTES,
        pause_s: float = 0.5,
    ) -> None:
        """Start reading after `cursor`, and stop once `room_bytes` have been read.

        `attach` streams the newest log file from its start, with the kubelet's time on each line.
        `is_over` tells whether the pod has ended.
        """
        self._attach, self._is_over, self._pause_s = attach, is_over, pause_s
        self._cursor, self._room_bytes = cursor, room_bytes
        self._lines: list[Line] = []
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    @property
    def is_too_long(self) -> bool:
        """Whether reading stopped because the log passed its size limit."""
        return self._room_bytes < 0

    def has_ended(self, within_s: float = 0) -> bool:
        """Wait up to `within_s` seconds for the reading to end, and tell whether it has."""
        self._thread.join(within_s)
        return not self._thread.is_alive()

    def take(self) -> list[Line]:
        """Return the lines that have arrived since the last call."""
        taken = self._lines[:]
        del self._lines[: len(taken)]
        return taken

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        while not (self._closed.is_set() or self.is_too_long):
            try:
                # This is asked first, since only a read that began after the end has every line.
                was_over = self._is_over()
                self._read(was_over)
                if was_over:
                    break
                if self._is_over():
                    continue
            except Exception as error:  # noqa: BLE001 - a lost connection has many names.
                logger.warning("Attaching to a probe's log again, after: %r", error)
            self._closed.wait(self._pause_s)

    def _read(self, is_last: bool) -> None:
        """Attach once, and collect the lines after the cursor. Mark a gap if the cursor is gone."""
        sought = self._cursor
        for cursor, content in _with_cursors(self._split(self._attach(), is_last)):
            if sought and _time_of(cursor) <= _time_of(sought):
                sought = None if cursor == sought else sought
                continue
            self._room_bytes -= len(content) + 1
            if self.is_too_long:
                return
            text = content.decode(errors="replace").replace("\0", "\ufffd")
            self._lines.append(Line(cursor, f"{text}\n", after_gap=bool(sought)))
            self._cursor, sought = cursor, None

    def _split(self, chunks: Iterable[bytes], with_rest: bool) -> Iterator[bytes]:
        """Yield the lines in a stream of chunks. `with_rest` includes an unterminated last line."""
        rest = bytearray()
        for chunk in chunks:
            if self._closed.is_set():
                return
            rest += chunk
            if b"\n" in chunk:
                *whole, rest = rest.split(b"\n")
                yield from map(bytes, whole)
            if len(rest) > MAX_LOG_BYTES:
                self._room_bytes = -1
                return
        if rest and with_rest:
            yield bytes(rest)


def _with_cursors(lines: Iterable[bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield each line's content with a cursor: its time, and its number within that time.

    The number is needed because CRI-O gives many lines the same time.
    """
    # The kubelet's own error messages come in the same stream, without a time.
    stamped = filter(None, map(_STAMPED.match, lines))
    for stamp, alike in groupby(stamped, key=lambda found: found[1]):
        for number, found in enumerate(alike, start=1):
            yield f"{stamp.decode()} {number}", found[2]


def _time_of(cursor: str) -> datetime:
    return datetime.fromisoformat(cursor.partition(" ")[0])


class FollowedPod:
    """A probe's pod in the cluster, whose log is stored as it grows."""

    def __init__(
        self, cluster: Cluster, namespace: str, name: str, runner: RunnerConfig, log: StoredLog
    ) -> None:
        self._cluster, self._where, self._runner, self._log = (
            cluster,
            (namespace, name),
            runner,
            log,
        )
        self._stream: LogStream | None = None
        self._noted: Manifest = {}
        self.pod: Manifest | None = None
        # Why the pod will not come to its proper end.
        self.problem: str | None = None
        self.was_told_to_stop = self.was_lost = False
        self.known_since = time.monotonic()
        self.running_since: float | None = None

    @property
    def is_running(self) -> bool:
        """Whether the container runs, even if the pod is being deleted."""
        return "running" in container_status(self.pod or {}).get("state", {})

    @property
    def is_done(self) -> bool:
        """Whether the pod has ended, or has a problem that rules out a proper end."""
        return bool(self.problem or termination_of(self.pod))

    @property
    def has_started(self) -> bool:
        """Whether the runner has printed the first line of its log."""
        return self._log.has_started

    @property
    def address(self) -> str:
        return str((self.pod or {})["status"]["podIP"])

    def poll(self) -> None:
        """Fetch the pod's state, store its new log lines, and note any fatal problem."""
        self.pod = pod = self._cluster.pod(*self._where)
        self._store_node_and_image()
        if not self._stream and (self.is_running or termination_of(pod)):
            self.running_since = time.monotonic()
            attach = partial(self._cluster.follow_log, *self._where)
            room_bytes = MAX_LOG_BYTES - self._log.size_bytes
            self._stream = LogStream(attach, self._is_over, self._log.cursor, room_bytes)
        self._store_lines()
        if not termination_of(pod) or (pod or {})["metadata"].get("deletionTimestamp"):
            # A pod that has a problem is removed on purpose, so it does not count as lost.
            self.was_lost = self.was_lost or (not self.problem and was_lost(pod, is_ours=False))
            self.give_up(why_cannot_run(pod, self._cluster.events))

    def give_up(self, why: str | None) -> None:
        """Record why the pod cannot end properly. Only the first reason is kept."""
        self.problem = self.problem or why

    def is_listening(self) -> bool:
        """Tell whether a worker pod's port accepts connections yet."""
        command = ["sh", "-c", '"$@" && echo listening', "-", *(self._runner.ready or [])]
        return self.is_running and "listening\n" in self._execute(command)

    def tell_to_stop(self) -> None:
        """Ask the runner to stop. Deleting the pod instead would take its log away too."""
        if self.is_running:
            self.was_told_to_stop = self.problem is None
            self._execute(self._runner.stop)

    def close(self, cause: str | None, is_watcher: bool) -> str | None:
        """Store the rest of the log, delete the pod, and return why it failed, if it did.

        `cause` is the reason why the pod was told to stop.
        """
        ended = termination_of(self.pod)
        if self._stream:
            self._stream.has_ended(0 if self.is_running else _LAST_LINES_LIMIT_S)
            self._stream.close()
            self._store_lines()
        crash = fatal_problem(self.pod, datetime.now(UTC)) if ended and ended["exitCode"] else None
        ended_early = is_watcher and not self.was_told_to_stop
        failure = self._log.close(self.problem or crash or cause, ended_early)
        if failure and ended and ended.get("reason") == "OOMKilled" and str(crash) not in failure:
            failure = f"{crash}: {failure}"
        self._cluster.delete_pod(*self._where)
        return failure

    def is_gone(self) -> bool:
        """Tell whether the pod has ended or no longer exists."""
        return bool(termination_of(self.pod)) or self._cluster.pod(*self._where) is None

    def _is_over(self) -> bool:
        pod = self._cluster.pod(*self._where)
        return pod is None or bool(termination_of(pod))

    def _store_node_and_image(self) -> None:
        """Store the pod's node and image when they become known or change."""
        status = container_status(self.pod or {})
        node = (self.pod or {}).get("spec", {}).get("nodeName")
        facts = {"node": node, "image": status.get("imageID") or status.get("image")}
        if node and facts != self._noted:
            self._log.row.note(**facts)
            self._noted = facts

    def _store_lines(self) -> None:
        if self._stream and (lines := self._stream.take()):
            text = "".join(LINES_LOST.decode() * line.after_gap + line.text for line in lines)
            self._log.add(text, lines[-1].cursor)
        if self._stream and self._stream.is_too_long:
            self.give_up(f"its log is past the limit of {MAX_LOG_BYTES // 2**20} MiB")

    def _execute(self, command: list[str]) -> str:
        """Run a command in the pod and return its output, or an empty string if that fails."""
        # The pod may have ended since its state was last fetched.
        with suppress(ApiException, CotenantError, OSError):
            return self._cluster.execute(*self._where, command)
        return ""
