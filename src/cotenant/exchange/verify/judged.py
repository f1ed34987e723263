"""Recomputes the audit, the comparisons and the standings from a bundle, without a database.

In a warehouse, the judgement reads the views. This module builds the same input from a bundle's
tables, with the formulas that it shares with the views in `cotenant.warehouse.formulas`.
"""

import math
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from cotenant.exchange.bundle.contents import JUDGED, STORED, Contents, table_file
from cotenant.exchange.bundle.table_files import TableData
from cotenant.exchange.verify.findings import Findings
from cotenant.study.store.facts import run_from, study_from
from cotenant.study.verdict.facts import FaultCell, Latencies, PointFacts, StudyFacts
from cotenant.study.verdict.judgement import Judgement
from cotenant.warehouse import formulas
from cotenant.warehouse.reading import Row


def judged_tables(contents: Contents) -> dict[str, TableData]:
    """Judge a bundle's results, and return the derived tables. A single run has only the audit."""
    judgement = Judgement(_study(contents))
    key = dict.fromkeys(("study_id", "subject_id"), contents.subject_id)
    return {
        name: TableData(
            table.c.keys(),
            [
                {name: _python_value((row | key).get(name)) for name in table.c.keys()}  # noqa: SIM118
                for row in getattr(judgement, name)
            ],
        )
        for name, table in JUDGED.items()
        if name == "audit" or contents.rows("studies")
    }


def _python_value(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def check_judged(contents: Contents, found: Findings) -> None:
    """Compare a bundle's derived tables with a new judgement of its results."""
    for name, data in judged_tables(contents).items():
        found.compare_all(name, contents.rows(name), data.rows, table_file("points"))


def _study(contents: Contents) -> StudyFacts:
    runs = sorted(contents.rows("runs"), key=lambda run: (run["started_at"], run["run_id"]))
    judged = []
    for run in runs:
        key = {"run_id": run["run_id"], "superseded": False}
        latest = contents.row("attempts", run_id=run["run_id"], attempt=run["attempt"])
        rows = sorted(
            contents.rows("points", **key), key=lambda p: (p["load"], p["trial"], p["device"])
        )
        points = [_point(contents, run, row) for row in rows]
        judged.append(run_from(latest | run, points, _faults(contents.rows("fault_trials", **key))))
    return study_from((contents.rows("studies") or runs)[0], judged)


def _faults(trials: Sequence[Row]) -> list[FaultCell]:
    """Return the worst verdict for each fault and kind of victim, as the view `faults` does."""
    worst, rank = {}, formulas.FAULT_VERDICTS_WORST_FIRST.index
    for trial in sorted(trials, key=lambda trial: -rank(trial["verdict"])):
        worst[trial["fault"], trial["victim"]] = FaultCell(trial["fault"], trial["verdict"])
    return list(worst.values())


def _point(contents: Contents, run: Row, row: Row) -> PointFacts:
    """Return a point with the computed columns of the view `points`, and its tenants' latencies."""
    attempt = contents.row("attempts", run_id=row["run_id"], attempt=row["attempt"])
    tenants = contents.rows("tenant_points", point_id=row["point_id"])
    sizes = [each["kv_cache_tokens"] for each in tenants]
    computed = {
        "verified": attempt["verified"],
        "tenants": run["tenants"],
        "flag_reasons": row["flags"],
        "trials": row["stated_trials"] or 1,
        "cache_hit_pct": formulas.cache_hit_pct(row, tenants),
        "kv_cache_tokens": sum(sizes) if sizes and None not in sizes else None,
        **{
            f"worst_{name}": max(
                (each[name] for each in tenants if each[name] is not None),
                default=row.get(f"stated_worst_{name}"),
            )
            for name in ("ttft_p99_ms", "itl_p99_ms")
        },
        **_sampled(contents, row, attempt),
    }
    requests, key = contents.large["requests"], {"point_id": row["point_id"], "is_warmup": False}
    names = sorted(each["tenant"] for each in tenants) if requests.count(**key) else []
    latencies = {name: _latencies(requests.rows(**key, tenant=name)) for name in names}
    # A bundle of an earlier version lacks the newer columns, which its import leaves empty.
    stored = dict.fromkeys(STORED["points"].c.keys()) | row
    return PointFacts(row["point_id"], row["load"], stored | computed, latencies)


def _latencies(requests: Iterable[Row]) -> Latencies:
    """Return the requests' latencies, which are infinite for a failure and NaN if unknown."""
    columns = {name: array("d") for name in Latencies._fields}
    for request in requests:
        for name, column in columns.items():
            value = math.inf if request["error_type"] else request[name]
            column.append(math.nan if value is None else value)
    return Latencies(*map(np.array, columns.values()))


def _sampled(contents: Contents, point: Row, attempt: Row) -> Row:
    """Return the point's columns that come from its device's samples."""
    if point["window_start_ns"] is None:
        return {}
    start, end = formulas.sample_window(point, attempt["clock_offset_ms"])
    key = {"run_id": point["run_id"], "device": point["device"], "tenant": ""}
    samples = contents.large["device_samples"].between(start, end, **key)
    return {
        "other_cpu_cores": formulas.other_cpu_cores(samples, start),
        "throttled_pct": formulas.throttled_pct(samples, formulas.THROTTLED_MASK),
        "overheated_pct": formulas.throttled_pct(samples, formulas.OVERHEATED_MASK),
    }
