"""Other people's figures that come with cotenant, each study in a file of `include/published`.

A rerun's figures beside those of the published study that its suite repeats.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from uuid import UUID

import yaml
from sqlalchemy import Engine

from cotenant.common.paths import bundled_dir
from cotenant.common.tables.sheets import Line, Sheet, column_key
from cotenant.common.validation import match_name
from cotenant.exchange.entries import Entry, Row, Source
from cotenant.exchange.importers.columns import LATENCIES, THROUGHPUTS
from cotenant.exchange.importers.store import Destination, Imported, store_study
from cotenant.exchange.importers.tables import read_table
from cotenant.warehouse.reading import Reader, rows_of

_MEANS = "a mean of each tenant's own percentile in each trial, on both sides"
_POINTS = f"""
    SELECT r.arm, r.mode, r.tenants, r.execution, r.settings, p.load,
           {", ".join(f"p.{name}" for name in THROUGHPUTS)},
           {", ".join(f"avg(t.{name}) AS {name}" for name in LATENCIES)}, p.barred
    FROM results.runs r JOIN results.points p USING (run_id)
         JOIN results.tenant_points t USING (point_id)
    WHERE %s IN (r.study_id, r.run_id) AND r.origin = 'measured' AND p.rankable
          AND r.deviations IS NOT NULL AND p.arrival = 'closed'
    GROUP BY p.point_id, 1, 2, 3, 4, 5, 6, 7, 8, 9, p.barred
    ORDER BY r.execution DESC, r.arm, p.load, p.point_id
"""


def measured_points(connection: Reader, study_or_run: UUID) -> list[Row]:
    """The sound ones, with their tenants' percentiles averaged as the published ones are."""
    return rows_of(connection, _POINTS, study_or_run)


def pair_up(
    points: Sequence[Row], entries: Sequence[Entry], arms: Mapping[str, Row]
) -> Iterator[Row]:
    """`arms` holds the mode and the options of each published arm."""
    groups: dict[tuple[str, int], list[Row]] = {}
    for point in points:
        for place, entry in enumerate(entries):
            if entry.run.arm in arms and _repeats(point, entry, arms[entry.run.arm]):
                groups.setdefault((point["arm"], place), []).append(point)
    for (arm, place), own in groups.items():
        entry = entries[place]
        for figure in (*THROUGHPUTS, *LATENCIES):
            usable = [point for point in own if figure not in point["barred"]]
            values = [point[figure] for point in usable if point[figure] is not None]
            if values and (stated := (entry.point or {}).get(figure)):
                yield {
                    "arm": arm,
                    "published_arm": entry.run.arm,
                    "execution": own[0]["execution"],
                    "load": own[0]["load"],
                    "figure": figure,
                    "measured": fmean(values),
                    "published": stated,
                    "ratio": fmean(values) / stated,
                    "note": _MEANS if figure in LATENCIES else None,
                }


def _repeats(point: Row, entry: Entry, arm: Row) -> bool:
    """The same work, by the same arm. Other differences are the run's `deviations`."""
    if entry.point is None or point["load"] != entry.point["load"]:
        return False
    own = point["settings"] | {"mode": point["mode"], "execution": point["execution"]}
    work = ("suite", "execution", "model", "input_tokens", "output_tokens")
    wanted = {name: entry.run.settings[name] for name in work} | arm
    return bool(point["tenants"] == entry.run.tenants and wanted.items() <= own.items())


# So many rows agree with a study's by no accident.
_ROWS_TO_RECOGNISE = 3
_ROUNDING = 0.006


class PublishedStudy(NamedTuple):
    credit: str
    sources: list[Source]
    # The mode and the options with which cotenant's suites repeat each arm.
    repeated_by: dict[str, Row]


def names() -> list[str]:
    return sorted(path.stem for path in (bundled_dir() / "include" / "published").glob("*.yaml"))


def sizing_tables() -> dict[str, Path]:
    """By study: its runs at a request rate, which have no throughput and so are no points."""
    folder = bundled_dir() / "include" / "published" / "sizing"
    return {path.stem: path for path in folder.glob("*.csv")}


def import_published(engine: Engine, name: str) -> UUID:
    """Safe to repeat."""
    return store_published(engine, Destination(name)).study_id


def store_published(engine: Engine, to: Destination) -> Imported:
    name = match_name("published study", to.name, names())
    return store_study(engine, published_study(name).sources, replace(to, name=name, replace=True))


@cache
def published_study(name: str) -> PublishedStudy:
    file = yaml.safe_load((bundled_dir() / "include" / "published" / f"{name}.yaml").read_bytes())
    credit = f"{file['credit']}. {file['licence']}. Source: {file['source']}"
    sources = [
        replace(
            read_table(_sheet(f"{name} {title}", table), table["setup"]),
            kind="published",
            credit=credit,
        )
        for title, table in file["tables"].items()
    ]
    return PublishedStudy(credit, sources, file.get("repeated_by", {}))


def beside(connection: Reader, study_or_run: UUID) -> list[Row]:
    """Each figure of a rerun beside the published one. Empty if its suite repeats no study."""
    points = measured_points(connection, study_or_run)
    return [
        row | {"study": name, "credit": study.credit}
        for name in (names() if points else ())
        if (study := published_study(name)).repeated_by
        for source in study.sources
        for row in pair_up(points, source.entries, study.repeated_by)
    ]


def _sheet(source: str, table: dict[str, Any]) -> Sheet:
    lines = [
        Line(number, {name: "" if value is None else str(value) for name, value in row.items()})
        for number, row in enumerate(_rows(table), start=1)
    ]
    return Sheet(source, list(lines[0].cells), lines)


def _rows(table: dict[str, Any]) -> Iterator[Row]:
    for run in table["runs"]:
        shared = {name: value for name, value in run.items() if name != "rows"}
        yield from (shared | dict(zip(table["columns"], row, strict=True)) for row in run["rows"])


def recognise(source: Source) -> tuple[str | None, Row]:
    """The credit of the study whose figures it holds. If it holds no others, their setup too."""
    own = [_mark(entry) for entry in source.entries]
    for name in names():
        for known in published_study(name).sources:
            marks = defaultdict(list)
            for place, figure in map(_mark, known.entries):
                marks[place].append(figure)
            same = [
                figure
                for place, figure in own
                if any(abs(each - figure) <= _ROUNDING for each in marks.get(place, []))
            ]
            # Counts of survivors alone may well be the same in someone's own trials.
            if sum(map(bool, same)) >= _ROWS_TO_RECOGNISE:
                return known.credit, known.options["given"] if len(same) == len(own) else {}
    return None, {}


def _mark(entry: Entry) -> tuple[tuple[object, ...], float]:
    """Its place in its study, and one figure."""
    arm = column_key(entry.run.arm)
    if point := entry.point:
        return (arm, point["load"]), next(filter(None, map(point.get, THROUGHPUTS)), 0)
    first = entry.trials[0]
    stall_ms = first.neighbours[0].get("longest_stall_ms") if first.neighbours else None
    return (arm, first.row["fault"], first.row["verdict"]), stall_ms or 0
