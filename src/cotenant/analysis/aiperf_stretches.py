"""Finds AIPerf's export folders, and sorts their phases into points by when they ran."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path

from cotenant.analysis.aiperf_export import read_phases
from cotenant.analysis.aiperf_records import RECORDS_FILE
from cotenant.analysis.aiperf_summary import (
    MANIFEST_FILE,
    SUMMARY_FILE,
    ConfiguredPhase,
    Manifest,
    Summary,
    read_json,
)
from cotenant.analysis.records import NS_PER_S, TenantLoad
from cotenant.analysis.request_spool import Spool
from cotenant.errors import InputError
from cotenant.spec.validation import match_name

MAX_DEPTH = 5
MAX_FOLDERS = 5000
# Of the shorter of two stretches. Less is one's tail meeting the other's start.
_TOGETHER_FROM = 0.5


@dataclass(frozen=True)
class Stretch:
    """One measured phase of one export: what one tenant adds to a point."""

    tenant: str
    phase: str
    # Of the whole export, with its settings; and of this phase alone.
    export: Summary | None
    summary: Summary | None
    load: TenantLoad | None
    # Unix seconds, if they are known.
    times: tuple[float, float] | None

    @property
    def configured(self) -> ConfiguredPhase:
        phases = self.export.input_config.phases if self.export else []
        return next((p for p in phases if p.name == self.phase), ConfiguredPhase(self.phase))

    @property
    def span(self) -> tuple[float, float]:
        return self.times or (0, 0)

    def seconds_with(self, other: "Stretch") -> float:
        return max(0, min(self.span[1], other.span[1]) - max(self.span[0], other.span[0]))

    @property
    def length_s(self) -> float:
        return self.seconds_with(self)


def find_exports(root: Path) -> list[Path]:
    found = []
    for count, (folder, inner, files) in enumerate(os.walk(root), start=1):
        if count > MAX_FOLDERS:
            raise InputError(f"{root}: past the limit of {MAX_FOLDERS} folders")
        inner.sort()
        if is_export := RECORDS_FILE in files or SUMMARY_FILE in files:
            found.append(Path(folder))
        if len(Path(folder).relative_to(root).parts) >= MAX_DEPTH:
            inner.clear()
        elif is_export and "phases" in inner:
            inner.remove("phases")
    if not found:
        raise InputError(
            f"{root} is no bundle, and neither it nor a folder in it has AIPerf's {RECORDS_FILE} "
            f"or {SUMMARY_FILE}. Name a table by its file"
        )
    return found


def files_of(folder: Path) -> list[Path]:
    """Those that figures come from."""
    named = (folder / name for name in (RECORDS_FILE, SUMMARY_FILE, MANIFEST_FILE))
    return [*filter(Path.is_file, named), *sorted(folder.glob(f"phases/*/{SUMMARY_FILE}"))]


def points_among(exports: Mapping[str, Path], phase: str | None = None) -> list[list[Stretch]]:
    """Stretches that ran at the same time are the tenants of one point. The earliest is first."""
    spool = Spool()
    stretches = [
        each for name, path in exports.items() for each in _stretches(name, path, phase, spool)
    ]
    _require_distinct(stretches)
    if len(exports) > 1 and not all(each.times for each in stretches):
        stretches = [replace(each, times=_wall_times(each)) for each in stretches]
    groups: list[list[Stretch]] = []
    for stretch in sorted(stretches, key=lambda each: each.span):
        met = [group for group in groups if any(_ran_together(stretch, each) for each in group)]
        if not met:
            groups.append([stretch])
        elif len(met) == 1 and all(_ran_together(stretch, each) for each in met[0]):
            met[0].append(stretch)
        else:
            others = ", ".join(f"{each.tenant} ({each.phase})" for group in met for each in group)
            raise InputError(
                f"{stretch.tenant} ({stretch.phase}) ran beside only some of {others}, so it is "
                "not clear which are the tenants of one point; import one point at a time"
            )
    return [sorted(group, key=lambda each: each.tenant) for group in groups]


def _ran_together(one: Stretch, other: Stretch) -> bool:
    enough_s = _TOGETHER_FROM * min(one.length_s, other.length_s)
    return one.tenant != other.tenant and one.seconds_with(other) > enough_s


def _stretches(tenant: str, folder: Path, wanted: str | None, spool: Spool) -> Iterator[Stretch]:
    export = read_json(folder / SUMMARY_FILE, Summary)
    manifest = read_json(folder / MANIFEST_FILE, Manifest) or Manifest()
    loads = read_phases(folder, tenant, spool=spool) if (folder / RECORDS_FILE).exists() else {}
    configured = export.input_config.phases if export else []
    names = [*loads] or [each.name for each in configured if each.is_measured] or ["profiling"]
    for name in [match_name("phase", wanted, names)] if wanted else names:
        own = folder / "phases" / Path(name).name / SUMMARY_FILE
        summary = export if len(names) == 1 else read_json(own, Summary)
        if not (summary or loads):
            raise InputError(f"{folder} has several phases, but neither records nor {own}")
        timed = loads[name].phase if loads else manifest.phase(name)
        times = (timed.start_ns / NS_PER_S, timed.end_ns / NS_PER_S) if timed else None
        yield Stretch(tenant, name, export, summary, loads.get(name), times)


def _wall_times(stretch: Stretch) -> tuple[float, float]:
    """A summary's times have no zone, so they can be compared only with those of another."""
    summary = stretch.summary
    if not (summary and summary.start_time and summary.end_time):
        raise InputError(f"{stretch.tenant} does not say when it ran; import it by itself")
    return _seconds(summary.start_time), _seconds(summary.end_time)


def _seconds(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _require_distinct(stretches: Sequence[Stretch]) -> None:
    for one, other in combinations(stretches, 2):
        firsts = [each.load.requests[0].request_id for each in (one, other) if each.load]
        is_same = one.summary and one.summary.start_time and one.summary == other.summary
        if is_same or len(set(firsts)) < len(firsts):
            raise InputError(
                f"{one.tenant} and {other.tenant} hold the same requests; give each folder once"
            )
