"""Reads the history of each series, and judges it afresh."""

from collections.abc import Collection, Mapping
from datetime import datetime
from itertools import groupby
from statistics import median

from cotenant.analysis.decision.history import judge_series
from cotenant.spec.validation import match_name
from cotenant.warehouse.facts import Connection, Row, rows_of


def judged_history(
    connection: Connection, series: Collection[str], since: datetime | None = None
) -> list[Row]:
    rows = rows_of(connection, _HISTORY, list(series), since)
    groups = groupby(rows, key=lambda row: row["series"])
    return [row for _, own in groups for row in judge_series(list(own))]


def latest_history(
    connection: Connection, wanted: Mapping[str, str | None], since: datetime | None
) -> list[Row]:
    """A row for each series, load and figure, from the last study or lone run that measured it."""
    known = rows_of(connection, "SELECT DISTINCT series, site, mode, model FROM results.history")
    for key, spelling in wanted.items():
        if spelling is not None:
            # A typo must not pass for a clean history.
            name = match_name(f"measured {key}", spelling, {row[key] for row in known})
            known = [row for row in known if row[key] == name]
    rows = judged_history(connection, {row["series"] for row in known}, since)
    latest = []
    for _, group in groupby(rows, key=lambda row: (row["series"], row["load"], row["figure"])):
        own = list(group)
        values = [row["value"] for row in own if row["occasion"] == own[-1]["occasion"]]
        latest.append(own[-1] | {"value": median(values)})
    return sorted(latest, key=lambda row: (row["site"], row["mode"], row["series"], row["load"]))


_HISTORY = """
    SELECT h.*, coalesce(h.study_id, h.run_id) AS occasion, r.versions
    FROM results.history h JOIN results.runs r USING (run_id)
    WHERE series = ANY (%s) AND measured_at >= coalesce(%s::timestamptz, '-infinity')
    ORDER BY series, measured_at, run_id, load, figure
"""
