"""Reads the history of each series, and judges it afresh."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from statistics import median

from cotenant.analysis.decision.history import judge_series, series_of, setup_changes
from cotenant.spec.validation import match_name
from cotenant.warehouse.facts import run_from
from cotenant.warehouse.reading import Connection, Row, rows_of

NO_FIGURE = "no_figure"


def judged_history(
    connection: Connection, series: Collection[str], since: datetime | None = None
) -> list[Row]:
    rows = rows_of(connection, _HISTORY, list(series), since)
    groups = groupby(rows, key=lambda row: row["series"])
    return [row for _, own in groups for row in judge_series(list(own))]


def latest_history(
    connection: Connection, wanted: Mapping[str, str | None], since: datetime | None
) -> list[Row]:
    """For each series, the loads and figures of the last study or lone run that has ended."""
    runs = rows_of(connection, _RUNS)
    for key, spelling in wanted.items():
        if spelling is not None:
            # A typo must not pass for a clean history.
            name = match_name(f"measured {key}", spelling, {run[key] for run in runs})
            runs = [run for run in runs if run[key] == name]
    runs = [run for run in runs if since is None or run["started_at"] >= since]
    last = {series_of(run_from(run, [], [])): run for run in runs}
    judged = judged_history(connection, last, since)
    by_series = {series: list(own) for series, own in groupby(judged, lambda row: row["series"])}
    latest = [row for series, rows in by_series.items() for row in _latest(rows, last[series])]
    return sorted(latest, key=lambda row: (row["site"], row["mode"], row["series"]))


def _latest(rows: Sequence[Row], last_run: Row) -> Iterator[Row]:
    own = [row for row in rows if row["occasion"] == (last_run["study_id"] or last_run["run_id"])]
    for _, group in groupby(own, key=lambda row: (row["load"], row["figure"])):
        same = list(group)
        yield same[-1] | {"value": median(row["value"] for row in same)}
    if not own:
        # It has failed, or every figure is barred: the worst of regressions may look like this.
        unknown = ("load", "figure", "value", "usual_value", "change_pct", "noise_pct")
        versions = {"setup_changes": setup_changes(rows[-1], last_run)}
        found = {"verdict": NO_FIGURE, "measured_at": last_run["started_at"]}
        yield rows[-1] | dict.fromkeys(unknown) | found | versions


_RUNS = """
    SELECT * FROM results.runs WHERE origin = 'measured' AND status <> 'running' ORDER BY started_at
"""
_HISTORY = """
    SELECT h.*, coalesce(h.study_id, h.run_id) AS occasion, r.versions
    FROM results.history h JOIN results.runs r USING (run_id)
    WHERE series = ANY (%s) AND measured_at >= coalesce(%s::timestamptz, '-infinity')
    ORDER BY series, measured_at, run_id, load, figure
"""
