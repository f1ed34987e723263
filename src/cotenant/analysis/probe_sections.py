"""Cuts a probe's log into its sections as it streams in, in chunks that may end anywhere."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from cotenant.analysis.strict_json import decode_json

# The runner prints no more of a step's standard output, nor of its standard error.
MAX_OUTPUT_BYTES = 4 * 2**20

_MARKER = re.compile(r"COTENANT (SETTINGS|SECTION|TIMES|TRUNCATED|EXIT|END) (\d{4}-\S+Z) (.*)")
_ENDING = re.compile(r"(\d{1,3}) (exited|finished|stopped|timed_out)")
_CPU_TIME = re.compile(r"(\d{1,9})m ?(\d{1,2}(?:\.\d+)?)s")
_STREAMS = {b"|": "stdout", b"!": "stderr"}


@dataclass
class RawSection:
    step: str
    labels: dict[str, str]
    started_at: datetime
    ended_at: datetime
    exit_code: int = 0
    ending: str = "exited"
    # User and system, with the timing add-on.
    cpu_s: tuple[float, float] | None = None
    truncated: set[str] = field(default_factory=set)
    output: dict[str, bytearray] = field(
        default_factory=lambda: {stream: bytearray() for stream in _STREAMS.values()}
    )

    def text(self, stream: str) -> str:
        return self.output[stream].decode(errors="replace").replace("\0", "")

    def is_truncated(self, stream: str) -> bool:
        return stream in self.truncated or len(self.output[stream]) >= MAX_OUTPUT_BYTES


class SectionSplitter:
    """Holds one line and one section at a time, and neither grows past the limit."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] | None = None
        self.started_at: datetime | None = None
        self.ended_at: datetime | None = None
        self.exit_code: int | None = None
        self.outcome: str | None = None
        self.unfinished: RawSection | None = None
        # Markers that are malformed or out of place.
        self.damaged = 0
        self._line = bytearray()

    def feed(self, chunk: bytes) -> list[RawSection]:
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
        """An editor may have dropped the last newline. Only a whole END marker counts then."""
        line = self._line.decode(errors="replace").rstrip()
        if re.fullmatch(rf"COTENANT END \S+ {_ENDING.pattern}", line):
            self._take(line.encode())
        self._line.clear()

    def _extend_line(self, piece: bytes) -> None:
        self._line += piece[: MAX_OUTPUT_BYTES + 2 - len(self._line)]

    def _take(self, line: bytes) -> RawSection | None:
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
        if not (found := _MARKER.fullmatch(line)) or self.ended_at:
            raise ValueError(line)
        kind, time, rest = found[1], datetime.fromisoformat(found[2]), found[3]
        if kind == "SETTINGS":
            if self.settings is not None:
                raise ValueError(line)
            self.settings, self.started_at = decode_json(rest.encode(), dict), time
        elif kind == "SECTION":
            self.damaged += self.unfinished is not None
            self.unfinished = _opened(_mapping(rest), time)
        elif kind == "END":
            self.damaged += self.unfinished is not None
            self.exit_code, self.outcome = _ending(rest)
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
        section.exit_code, section.ending = _ending(rest)
        section.ended_at, self.unfinished = time, None
        return section


def _mapping(text: str) -> dict[str, Any]:
    if not isinstance(data := json.loads(text), dict):
        raise ValueError(text)
    return data


def _opened(heading: dict[str, Any], time: datetime) -> RawSection:
    step, labels = heading.get("step"), heading.get("labels", {})
    if not isinstance(step, str) or not isinstance(labels, dict):
        raise ValueError(heading)
    return RawSection(step, {name: str(text) for name, text in labels.items()}, time, time)


def _ending(text: str) -> tuple[int, str]:
    if not (found := _ENDING.fullmatch(text)):
        raise ValueError(text)
    return int(found[1]), found[2]
