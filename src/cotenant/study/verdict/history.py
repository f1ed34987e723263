"""Follows each site, mode and workload over time, and finds a change beyond the noise."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from cotenant.benchmark.metrics.engine import known_versions
from cotenant.config.params import DEFAULT_MARGIN_PCT, RunParams
from cotenant.study.verdict.arms import Arm, essential_settings
from cotenant.study.verdict.audit import energy_method
from cotenant.study.verdict.facts import FIGURES, PERCENTILES, Run
from cotenant.study.verdict.readings import Readings
from cotenant.study.verdict.statistics import LogMean, holm, log_change

# Stricter than a study's, since one check covers many series and is repeated for ever.
HISTORY_ALPHA = 0.01
REFERENCE_RUNS = 20
_FOLLOWED = ("tokens_per_s", *PERCENTILES, "joules_per_token")

Row = dict[str, Any]
# A load, a figure, and the method by which that was measured.
_Level = tuple[float, str, str | None]


def history_entries(arms: Sequence[Arm], readings: Readings) -> list[Row]:
    """One for each measured run, load and figure that can be ranked."""
    runs = {run.run_id: run for arm in arms for run in arm.runs}
    return [
        {
            "run_id": run.run_id,
            "series": series_of(run),
            "load": load,
            "figure": figure,
            "value": reading.value,
            "method": energy_method(reading.points[0]) if figure == "joules_per_token" else None,
        }
        for run in runs.values()
        if run.origin == "measured"
        for load, points in readings.levels(run).items()
        for figure in _FOLLOWED
        if (reading := readings.read(points, figure)) and not reading.barred_by and reading.value
    ]


def series_of(run: Run) -> str:
    """A param at its default is left out, so that a new param does not end every series."""
    fields = RunParams.model_fields
    kept = {
        key: value
        for key, value in essential_settings(run).items()
        if key not in fields or value != fields[key].default
    }
    identity = json.dumps([run.mode, run.setup.get("node"), kept], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def judge_series(entries: Sequence[Mapping[str, Any]]) -> list[Row]:
    """The entries of one series, oldest first, each with its `occasion` and its `versions`.

    The runs of one occasion, a study or a lone run, are judged together against the runs before
    them. Those that had regressed are no yardstick, so a regression stays one until all others
    have passed out of the reference.
    """
    occasions: dict[object, dict[_Level, list[Mapping[str, Any]]]] = {}
    for entry in entries:
        levels = occasions.setdefault(entry["occasion"], defaultdict(list))
        levels[entry["load"], entry["figure"], entry.get("method")].append(entry)
    past: dict[_Level, list[Row]] = defaultdict(list)
    for levels in occasions.values():
        references = {
            level: [row for row in past[level][-REFERENCE_RUNS:] if row["verdict"] != "regressed"]
            for level in levels
        }
        changes = {
            level: change
            for level, own in levels.items()
            if (change := log_change(_values(references[level]), _values(own)))
        }
        p_values = holm([change.p_different() for change in changes.values()])
        adjusted = dict(zip(changes, p_values, strict=True))
        for level, own in levels.items():
            judged = _judged(level[1], references[level], changes.get(level), adjusted.get(level))
            past[level] += [
                {
                    **entry,
                    **judged,
                    "setup_changes": setup_changes([entry, *references[level]][-1], entry),
                }
                for entry in own
            ]
    return [row for rows in past.values() for row in rows]


def _values(rows: Sequence[Mapping[str, Any]]) -> list[float]:
    return [row["value"] for row in rows]


def _judged(
    figure: str, reference: Sequence[Row], change: LogMean | None, p_adjusted: float | None
) -> Row:
    if change is None or p_adjusted is None:
        verdict, change_pct = "too_little_history", None
    else:
        verdict, change_pct = "steady", 100 * math.expm1(change.mean)
        if p_adjusted <= HISTORY_ALPHA and abs(change_pct) > DEFAULT_MARGIN_PCT:
            is_better = (change_pct > 0) == FIGURES[figure].more_is_better
            verdict = "improved" if is_better else "regressed"
    return {
        "verdict": verdict,
        "change_pct": change_pct,
        "noise_pct": 100 * (change.reach - 1) if change else None,
        "usual_value": median(_values(reference)) if reference else None,
        "reference_runs": len(reference),
    }


def setup_changes(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> list[str]:
    then, now = known_versions(earlier["versions"]), known_versions(later["versions"])
    return [
        f"{key}: {then[key]} to {now[key]}"
        for key in sorted(then.keys() & now.keys())
        if then[key] != now[key]
    ]
