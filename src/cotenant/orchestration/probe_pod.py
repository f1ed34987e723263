"""One pod of a probe, followed from any task: its state, its log and its end."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from kubernetes.client import ApiException

from cotenant.analysis.probe_log import LINES_LOST
from cotenant.cluster.api import Cluster
from cotenant.cluster.pod_base import Manifest
from cotenant.cluster.pod_status import (
    container_status,
    ending_of,
    fatal_problem,
    was_lost,
    why_hopeless,
)
from cotenant.cluster.probe_stream import MAX_LOG_BYTES, LogStream
from cotenant.errors import CotenantError
from cotenant.spec.probe_templates_runner import RunnerConfig
from cotenant.warehouse.probe_logs import StoredLog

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
