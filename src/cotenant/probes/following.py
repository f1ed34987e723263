"""One pod of a probe, followed from any task: its state, its log and its end.

Follows a pod's log as it grows: each line once, and a word where some are lost.

The kubelet rotates a log, by default at 10 MiB. A reader that is attached goes on into the new
file, but one that attaches later is given the newest file alone.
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
    ending_of,
    fatal_problem,
    was_lost,
    why_hopeless,
)
from cotenant.kube.pods import Manifest
from cotenant.probes.parser import LINES_LOST
from cotenant.probes.runner import RunnerConfig
from cotenant.probes.store import StoredLog

MAX_LOG_BYTES = 64 * 2**20
_STAMPED = re.compile(rb"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)) (.*)", re.DOTALL)
logger = logging.getLogger(__name__)


class Line(NamedTuple):
    cursor: str
    text: str
    after_gap: bool


class LogStream:
    def __init__(
        self,
        attach: Callable[[], Iterable[bytes]],
        is_over: Callable[[], bool],
        cursor: str | None = None,
        room_bytes: int = MAX_LOG_BYTES,
        pause_s: float = 0.5,
    ) -> None:
        """`attach` gives the newest file from its start, with the kubelet's time on each line."""
        self._attach, self._is_over, self._pause_s = attach, is_over, pause_s
        self._cursor, self._room_bytes = cursor, room_bytes
        self._lines: list[Line] = []
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    @property
    def is_too_long(self) -> bool:
        return self._room_bytes < 0

    def has_ended(self, within_s: float = 0) -> bool:
        self._thread.join(within_s)
        return not self._thread.is_alive()

    def take(self) -> list[Line]:
        """Those that have come since the last call."""
        taken = self._lines[:]
        del self._lines[: len(taken)]
        return taken

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        while not (self._closed.is_set() or self.is_too_long):
            try:
                # Asked first: only a reading that began after the end is sure to have it all.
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
    """A line's time, and its number among those of that time: CRI-O gives many the same."""
    # The kubelet's own complaints come in the same stream, with no time.
    stamped = filter(None, map(_STAMPED.match, lines))
    for stamp, alike in groupby(stamped, key=lambda found: found[1]):
        for number, found in enumerate(alike, start=1):
            yield f"{stamp.decode()} {number}", found[2]


def _time_of(cursor: str) -> datetime:
    return datetime.fromisoformat(cursor.partition(" ")[0])


_LAST_LINES_LIMIT_S = 30


class FollowedPod:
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
        # Why it will not come to its proper end.
        self.problem: str | None = None
        self.was_told_to_stop = self.was_lost = False
        self.known_since = time.monotonic()
        self.running_since: float | None = None

    @property
    def is_running(self) -> bool:
        """Also while it is being deleted."""
        return "running" in container_status(self.pod or {}).get("state", {})

    @property
    def is_done(self) -> bool:
        return bool(self.problem or ending_of(self.pod))

    @property
    def has_started(self) -> bool:
        return self._log.has_started

    @property
    def address(self) -> str:
        return str((self.pod or {})["status"]["podIP"])

    def look(self) -> None:
        """Stores what it has printed meanwhile."""
        self.pod = pod = self._cluster.pod(*self._where)
        self._note_place()
        if not self._stream and (self.is_running or ending_of(pod)):
            self.running_since = time.monotonic()
            attach = partial(self._cluster.follow_log, *self._where)
            room_bytes = MAX_LOG_BYTES - self._log.size_bytes
            self._stream = LogStream(attach, self._is_over, self._log.cursor, room_bytes)
        self._store_lines()
        if not ending_of(pod) or (pod or {})["metadata"].get("deletionTimestamp"):
            # Not once it has a problem, since it is then removed on purpose.
            self.was_lost = self.was_lost or (not self.problem and was_lost(pod, is_ours=False))
            self.give_up(why_hopeless(pod, self._cluster.events))

    def give_up(self, why: str | None) -> None:
        self.problem = self.problem or why

    def is_listening(self) -> bool:
        asking = ["sh", "-c", '"$@" && echo listening', "-", *(self._runner.ready or [])]
        return self.is_running and "listening\n" in self._execute(asking)

    def tell_to_stop(self) -> None:
        """Not by deleting it, which would take its log away too."""
        if self.is_running:
            self.was_told_to_stop = self.problem is None
            self._execute(self._runner.stop)

    def close(self, cause: str | None, is_watcher: bool) -> str | None:
        """Removes it, and returns why it has failed. `cause` is why it was told to stop."""
        ended = ending_of(self.pod)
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
        return bool(ending_of(self.pod)) or self._cluster.pod(*self._where) is None

    def _is_over(self) -> bool:
        pod = self._cluster.pod(*self._where)
        return pod is None or bool(ending_of(pod))

    def _note_place(self) -> None:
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
        # It may have ended since the last look.
        with suppress(ApiException, CotenantError, OSError):
            return self._cluster.execute(*self._where, command)
        return ""
