"""Parse a probe pod's log as it streams in, into the values of each section and a final summary.

The runner frames each step's output as a section between `COTENANT` marker lines. The log arrives
in chunks that may end anywhere, even within a line.
"""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from cotenant.common.strict_json import decode_json
from cotenant.config.probe_templates import TIMING_VALUES, Probe, Step
from cotenant.probes.readers import Found, UnreadableError, read_values, storable

# The runner prints no more of a step's standard output, nor of its standard error.
MAX_OUTPUT_BYTES = 4 * 2**20

_MARKER = re.compile(r"COTENANT (SETTINGS|SECTION|TIMES|TRUNCATED|EXIT|END) (\d{4}-\S+Z) (.*)")
_ENDING = re.compile(r"(\d{1,3}) (exited|finished|stopped|timed_out)")
_CPU_TIME = re.compile(r"(\d{1,9})m ?(\d{1,2}(?:\.\d+)?)s")
_STREAMS = {b"|": "stdout", b"!": "stderr"}

MAX_READINGS = 1_000_000
# A log's reader inserts this where it missed lines. It drops the open section and flags the log.
LINES_LOST = b"\nCOTENANT LOST\n"
_EXCERPT = 600


@dataclass
class RawSection:
    """One step's output, times and exit code, before any values are read from it."""

    step: str
    labels: dict[str, str]
    started_at: datetime
    ended_at: datetime
    exit_code: int = 0
    ending: str = "exited"
    # The user and system CPU seconds, if the timing add-on is on.
    cpu_s: tuple[float, float] | None = None
    truncated: set[str] = field(default_factory=set)
    output: dict[str, bytearray] = field(
        default_factory=lambda: {stream: bytearray() for stream in _STREAMS.values()}
    )

    def text(self, stream: str) -> str:
        """Return the step's `stdout` or `stderr` as text that Postgres can store."""
        return self.output[stream].decode(errors="replace").replace("\0", "")

    def is_truncated(self, stream: str) -> bool:
        return stream in self.truncated or len(self.output[stream]) >= MAX_OUTPUT_BYTES


class SectionSplitter:
    """Cuts a streaming log into sections.

    It holds one line and one section at a time, and neither grows past MAX_OUTPUT_BYTES.
    """

    def __init__(self) -> None:
        self.settings: dict[str, Any] | None = None
        self.started_at: datetime | None = None
        self.ended_at: datetime | None = None
        self.exit_code: int | None = None
        self.outcome: str | None = None
        self.unfinished: RawSection | None = None
        # The number of markers that were malformed or out of place.
        self.damaged = 0
        self._line = bytearray()

    def feed(self, chunk: bytes) -> list[RawSection]:
        """Take the next chunk of the log, and return the sections that it finishes."""
        *whole, rest = chunk.split(b"\n")
        finished = []
        for piece in whole:
            self._extend_line(piece)
            line, self._line = bytes(self._line), bytearray()
            if section := self._take(line.removesuffix(b"\r")):
                finished.append(section)
        self._extend_line(rest)
        return finished

    def close(self) -> None:
        """End the log. A last line without a newline counts only if it is a whole END marker.

        An editor may have dropped that newline from a saved log.
        """
        line = self._line.decode(errors="replace").rstrip()
        if re.fullmatch(rf"COTENANT END \S+ {_ENDING.pattern}", line):
            self._take(line.encode())
        self._line.clear()

    def _extend_line(self, piece: bytes) -> None:
        self._line += piece[: MAX_OUTPUT_BYTES + 2 - len(self._line)]

    def _take(self, line: bytes) -> RawSection | None:
        """Handle one line, and return the section that it finishes, if any."""
        if self.unfinished and line[:1] in _STREAMS and line[1:2] in (b" ", b""):
            output = self.unfinished.output[_STREAMS[line[:1]]]
            output += (line[2:] + b"\n")[: MAX_OUTPUT_BYTES - len(output)]
        elif line.startswith(b"COTENANT "):
            try:
                return self._take_marker(line.decode().rstrip())
            except (ValueError, RecursionError):
                # Whatever it was, the open section can no longer be trusted.
                self.damaged, self.unfinished = self.damaged + 1, None
        return None

    def _take_marker(self, line: str) -> RawSection | None:
        """Handle a marker line, or raise ValueError if it is malformed or out of place."""
        if not (found := _MARKER.fullmatch(line)) or self.ended_at:
            raise ValueError(line)
        kind, time, rest = found[1], datetime.fromisoformat(found[2]), found[3]
        if kind == "SETTINGS":
            if self.settings is not None:
                raise ValueError(line)
            self.settings, self.started_at = decode_json(rest.encode(), dict), time
        elif kind == "SECTION":
            self.damaged += self.unfinished is not None
            self.unfinished = _open_section(_parse_object(rest), time)
        elif kind == "END":
            self.damaged += self.unfinished is not None
            self.exit_code, self.outcome = _parse_ending(rest)
            self.ended_at, self.unfinished = time, None
        else:
            return self._take_in_section(kind, time, rest)
        return None

    def _take_in_section(self, kind: str, time: datetime, rest: str) -> RawSection | None:
        if not (section := self.unfinished):
            raise ValueError(kind)
        if kind == "TRUNCATED":
            section.truncated |= {rest} & section.output.keys()
            return None
        if kind == "TIMES":
            times = (60 * int(whole) + float(part) for whole, part in _CPU_TIME.findall(rest))
            user_before, system_before, user, system = times
            section.cpu_s = (round(user - user_before, 6), round(system - system_before, 6))
            return None
        section.exit_code, section.ending = _parse_ending(rest)
        section.ended_at, self.unfinished = time, None
        return section


def _parse_object(text: str) -> dict[str, Any]:
    if not isinstance(data := json.loads(text), dict):
        raise ValueError(text)
    return data


def _open_section(heading: dict[str, Any], time: datetime) -> RawSection:
    """Start a section from the heading of its SECTION marker."""
    step, labels = heading.get("step"), heading.get("labels", {})
    if not isinstance(step, str) or not isinstance(labels, dict):
        raise ValueError(heading)
    return RawSection(step, {name: str(text) for name, text in labels.items()}, time, time)


def _parse_ending(text: str) -> tuple[int, str]:
    """Parse the exit code and the kind of ending from an EXIT or END marker."""
    if not (found := _ENDING.fullmatch(text)):
        raise ValueError(text)
    return int(found[1]), found[2]


class Reading(NamedTuple):
    """One value that a probe measured."""

    name: str
    value: float
    unit: str
    labels: dict[str, str]
    # The time at which the reading's section ended.
    time: datetime


class Section(NamedTuple):
    """One finished run of a step, with the values that were read from its output."""

    number: int
    step: str
    labels: dict[str, str]
    started_at: datetime
    ended_at: datetime
    # None for a step that was stopped, or that ran into the time limit.
    exit_code: int | None
    readings: list[Reading]
    # What the step printed: its standard output, then its standard error.
    text: str


class LogSummary(NamedTuple):
    """The outcome of a whole log, with the numbers of its sections and readings."""

    # `cut` is a log that lacks a part, and shows no failure in what is left.
    status: Literal["succeeded", "failed", "cut"]
    failure: str | None
    flags: dict[str, str]
    settings: dict[str, Any] | None
    started_at: datetime | None
    ended_at: datetime | None
    exit_code: int | None
    sections: int
    readings: int


class LogParser:
    """Turns a streaming log into sections with values, and finally into a summary.

    No content of a log makes it raise an error, and it keeps none of the sections that it returns.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._steps = {step.name: step for step in probe.steps}
        self._splitter = SectionSplitter()
        # For each flag, the number of readings past its threshold, and the worst of them.
        self._breaches: dict[str, tuple[int, Reading]] = {}
        self._failure: str | None = None
        self._sections = self._readings = self._step_readings = 0

    @property
    def started(self) -> bool:
        """Whether the log's first marker has been seen."""
        return self._splitter.started_at is not None

    def feed(self, chunk: bytes) -> list[Section]:
        """Take the next chunk of the log, and return the sections that it finishes."""
        return [self._read(section) for section in self._splitter.feed(chunk)]

    def close(self) -> LogSummary:
        """End the log, and return its status, failure and flags."""
        log = self._splitter
        log.close()
        gaps, flags = self._gaps(), self._concern_flags()
        failure = self._failure
        if log.outcome == "timed_out":
            failure = failure or "it ran into its time limit"
            flags["time_limit"] = "the time limit ended it; the finished sections are kept"
        elif log.exit_code:
            failure = failure or f"it ended with the exit code {log.exit_code}"
        is_worker = (log.settings or {}).get("role") == "worker"
        if not (self._step_readings or is_worker or failure or gaps):
            flags["no_values"] = "it ended without a value"
        flags |= {"cut": "; ".join(gaps)} if gaps else {}
        return LogSummary(
            status="failed" if failure else "cut" if gaps else "succeeded",
            failure=failure,
            flags=flags,
            settings=log.settings,
            started_at=log.started_at,
            ended_at=log.ended_at,
            exit_code=log.exit_code,
            sections=self._sections,
            readings=self._readings,
        )

    def _gaps(self) -> list[str]:
        """Return a phrase for each way in which the log is incomplete."""
        log = self._splitter
        place = f" in the step {storable(log.unfinished.step)}" if log.unfinished else ""
        settings = log.settings or {}
        ends_by_a_stop = settings.get("shape") == "beside" or settings.get("role") == "worker"
        gaps = {
            "it was stopped before its end": log.outcome == "stopped" and not ends_by_a_stop,
            "the log's start, with its settings, is missing": log.settings is None,
            f"the log breaks off{place}; its finished sections are kept": log.ended_at is None,
            "lines are lost or damaged, and their sections are left out": log.damaged,
            f"values past the limit of {MAX_READINGS} are left out": self._readings >= MAX_READINGS,
        }
        return [gap for gap, applies in gaps.items() if applies]

    def _read(self, raw: RawSection) -> Section:
        labels = {storable(name): storable(text) for name, text in raw.labels.items()}
        step_values = self._step_values(raw)
        self._step_readings += len(step_values)
        readings = [
            Reading(value.name, value.value, value.unit, labels | value.labels, raw.ended_at)
            for value in (*step_values, *_timing(raw))
        ][: MAX_READINGS - self._readings]
        self._sections, self._readings = self._sections + 1, self._readings + len(readings)
        self._note_concerns(readings)
        code = raw.exit_code if raw.ending == "exited" else None
        times, text = (raw.started_at, raw.ended_at), raw.text("stdout") + raw.text("stderr")
        return Section(self._sections, storable(raw.step), labels, *times, code, readings, text)

    def _step_values(self, raw: RawSection) -> list[Found]:
        """Return the values in a step's output, and record any failure of the step or reader."""
        step = self._steps.get(raw.step)
        if raw.ending == "exited" and raw.exit_code:
            self._fail(raw, f"ended with the exit code {raw.exit_code}")
        elif step and (raw.ending == "exited" or step.read_if_stopped):
            try:
                return _values(step, raw)
            except UnreadableError as error:
                if raw.ending == "exited":
                    self._fail(raw, f"printed what cannot be read ({storable(error)})")
        return []

    def _fail(self, raw: RawSection, what: str) -> None:
        """Record the log's first failure, with the end of what the step printed."""
        printed = raw.text("stderr").strip() or raw.text("stdout").strip()
        excerpt = " ".join(storable(printed[-_EXCERPT:], _EXCERPT).split())
        cause = f"the step {storable(raw.step)} {what}"
        self._failure = self._failure or (f"{cause}: {excerpt}" if excerpt else cause)

    def _note_concerns(self, readings: list[Reading]) -> None:
        """Count the readings past a threshold of the probe's `concerns`, and keep the worst."""
        is_beside = (self._splitter.settings or {}).get("shape") == "beside"
        for flag, concern in self._probe.concerns.items():
            if concern.only_alone and is_beside:
                continue
            for reading in readings:
                if reading.name == concern.value and concern.excess(reading.value) > 0:
                    count, worst = self._breaches.get(flag, (0, reading))
                    is_worse = concern.excess(reading.value) > concern.excess(worst.value)
                    self._breaches[flag] = (count + 1, reading if is_worse else worst)

    def _concern_flags(self) -> dict[str, str]:
        """Return a flag for each threshold that was passed, which describes the worst reading."""
        flags = {}
        for flag, (count, worst) in self._breaches.items():
            where = "".join(f", {name} {text}" for name, text in worst.labels.items())
            seen = f"{worst.name} was {worst.value:g} at {worst.time:%H:%M:%S} UTC{where}"
            others = f", the worst of {count} such readings" if count > 1 else ""
            flags[flag] = f"{self._probe.concerns[flag].means} ({seen}{others})"
        return flags


def _values(step: Step, raw: RawSection) -> list[Found]:
    """Apply a step's readers to its output, or raise UnreadableError."""
    if any(raw.is_truncated(reader.stream) for reader in step.read):
        raise UnreadableError(f"past the limit of {MAX_OUTPUT_BYTES // 2**20} MiB")
    return [value for reader in step.read for value in read_values(reader, raw.text(reader.stream))]


def _timing(raw: RawSection) -> list[Found]:
    """Return a step's wall and CPU times as values, if the timing add-on recorded them."""
    if raw.cpu_s is None:
        return []
    seconds = ((raw.ended_at - raw.started_at).total_seconds(), *raw.cpu_s)
    return [
        Found(name, value, "s", {"step": storable(raw.step)})
        for name, value in zip(TIMING_VALUES, seconds, strict=True)
    ]
