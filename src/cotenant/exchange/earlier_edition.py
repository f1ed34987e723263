"""Checks AIPerf's exports that were imported before cotenant checked their load and workload."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cotenant.analysis.result_values import TOKEN_COLUMNS
from cotenant.exchange.entries import Entry, Row

WHY_IN_PART = "an earlier version imported it; its load, workload and flags are taken as stored"
_JUDGED_ANEW = {"flags", "slo_met", "fairness", "model", "trial"}
_JUDGED_ANEW |= {"arrival", "load", "concurrency", "request_rate_per_s"}
_OF_THE_WINDOW = {"window_start_ns", "window_end_ns", "overlap_pct", *TOKEN_COLUMNS}


def as_read_earlier(entry: Entry, point: Row, tenants: Sequence[Mapping[str, object]]) -> Entry:
    """Return an entry with the stored values in those columns that are now read in another way."""
    # The phases of AIPerf before 0.13 were timed otherwise. The oldest name a model but no version.
    version, model = entry.run.versions.get("aiperf"), entry.tenant_points[0]["model"]
    is_same = version.startswith("0.13") if version else model is None
    is_same &= all(row["output_tokens"] is not None for row in entry.tenant_points)
    changed = _JUDGED_ANEW if is_same else _JUDGED_ANEW | _OF_THE_WINDOW
    by_name = {row["tenant"]: row for row in tenants}

    def merged(now: Row, stored: Mapping[str, object]) -> Row:
        return now | {name: stored[name] for name in changed if name in stored}

    return replace(
        entry,
        point=merged(entry.point or {}, point),
        tenant_points=[merged(row, by_name.get(row["tenant"], {})) for row in entry.tenant_points],
    )
