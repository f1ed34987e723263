"""Tracks runs of the same mode, node and settings over time, and finds changes beyond noise."""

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
from cotenant.study.verdict.facts import COUNTERPARTS, FIGURES, PERCENTILES, RunFacts
from cotenant.study.verdict.readings import Readings
from cotenant.study.verdict.rows import HistoryEntry
from cotenant.study.verdict.statistics import LogMean, holm, log_change

# This is stricter than in a study, since one check covers many series and is repeated for ever.
HISTORY_ALPHA = 0.01
# A result is compared with at most this many earlier runs.
REFERENCE_RUNS = 20
_TRACKED = {"tokens_per_s", *PERCENTILES, "joules_per_token", *COUNTERPARTS}

# A load, a metric, the method by which the metric was measured, and the service.
_Level = tuple[float, str, str | None, str | None]


def history_entries(arms: Sequence[Arm], readings: Readings) -> list[HistoryEntry]:
    """Return the values to track for regressions: one for each run, service, load and metric.

    Imported values, and those that the audit has excluded, are left out.
    """
    runs = {(run.run_id, arm.service_name): run for arm in arms for run in arm.runs}
    return [
        {
            "run_id": run.run_id,
            "series": series_of(run),
            "load": load,
            "figure": figure,
            "value": reading.value,
            "method": energy_method(reading.points[0]) if figure == "joules_per_token" else None,
            "service": service,
        }
        for (_, service), run in runs.items()
        if run.origin == "measured"
        for load, points in readings.levels(run).items()
        for figure in points[0].figures
        if figure in _TRACKED
        if (reading := readings.read(points, figure)) and not reading.barred_by and reading.value
    ]


def series_of(run: RunFacts) -> str:
    """Return a hash of a run's mode, node and settings, which identifies its repeats over time.

    A param at its default is left out, so that adding a new param does not change every hash.
    """
    fields = RunParams.model_fields
    kept = {
        key: value
        for key, value in essential_settings(run).items()
        if key not in fields or value != fields[key].default
    }
    identity = json.dumps([run.mode, run.setup.get("node"), kept], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def judge_series(entries: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Check repeated runs of one setup for regressions, and return each entry with a verdict.

    An entry is one metric of a run at one load. The entries come oldest first, each with `versions`
    and an `occasion`, the id of its study or lone run. The runs of one study are tested together
    against the earlier runs. Regressed runs are left out of that reference, so a regression is
    reported until the good runs have aged out of it.
    """
    occasions: dict[object, dict[_Level, list[Mapping[str, Any]]]] = {}
    for entry in entries:
        levels = occasions.setdefault(entry["occasion"], defaultdict(list))
        level = entry["load"], entry["figure"], entry.get("method"), entry.get("service")
        levels[level].append(entry)
    past: dict[_Level, list[dict[str, Any]]] = defaultdict(list)
    for levels in occasions.values():
        references = {
            level: [row for row in past[level][-REFERENCE_RUNS:] if row["verdict"] != "regressed"]
            for level in levels
        }
        changes = {
            level: change
            for level, level_entries in levels.items()
            if (change := log_change(_values(references[level]), _values(level_entries)))
        }
        p_values = holm([change.p_different() for change in changes.values()])
        adjusted = dict(zip(changes, p_values, strict=True))
        for level, level_entries in levels.items():
            judged = _change_columns(
                level[1], references[level], changes.get(level), adjusted.get(level)
            )
            past[level] += [
                {
                    **entry,
                    **judged,
                    "setup_changes": setup_changes([entry, *references[level]][-1], entry),
                }
                for entry in level_entries
            ]
    return [row for rows in past.values() for row in rows]


def _values(rows: Sequence[Mapping[str, Any]]) -> list[float]:
    return [row["value"] for row in rows]


def _change_columns(
    figure: str,
    reference: Sequence[dict[str, Any]],
    change: LogMean | None,
    p_adjusted: float | None,
) -> dict[str, Any]:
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
    """Describe each hardware or software version that differs between two runs."""
    then, now = known_versions(earlier["versions"]), known_versions(later["versions"])
    return [
        f"{key}: {then[key]} to {now[key]}"
        for key in sorted(then.keys() & now.keys())
        if then[key] != now[key]
    ]
