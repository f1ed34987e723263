"""A rerun's figures beside those of the published study that its suite repeats."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from uuid import UUID

from cotenant.exchange.columns import LATENCIES, THROUGHPUTS
from cotenant.exchange.entries import Entry, Row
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
