"""A point from its tenants' summaries alone: no common window, and no pooled percentile."""

from collections.abc import Iterator, Sequence
from typing import Any

from cotenant.analysis.aiperf_stretches import Stretch
from cotenant.analysis.aiperf_summary import Scalar, Summary
from cotenant.analysis.point_values import PointValues
from cotenant.analysis.validity import MAX_ERROR_RATE, MIN_OUTPUT_FRACTION
from cotenant.errors import InputError

Row = dict[str, Any]
_COUNTS = ("requests", "failed_requests", "input_tokens", "output_tokens", "cached_tokens")


def summary_values(stretches: Sequence[Stretch]) -> PointValues:
    tenants, reasons = {}, dict[str, list[str]]()
    for each in stretches:
        if not (each.summary and (each.summary.request_count or each.summary.error_request_count)):
            raise InputError(f"{each.tenant} has no summary that counts the requests of its load")
        tenants[each.tenant] = own = _figures(each.tenant, each.summary)
        for flag, reason in _flags(each.export or each.summary, own):
            reasons.setdefault(flag, []).append(f"{each.tenant}: {reason}")
    rows = list(tenants.values())
    if len(rows) == 1:
        point = {name: value for name, value in rows[0].items() if name != "tenant"}
    else:
        point = {name: _total(rows, name) for name in (*_COUNTS, "tokens_per_s_summed")}
        starts, ends = zip(*(each.span for each in stretches), strict=True)
        point["overlap_pct"] = 100 * (min(ends) - max(starts)) / (max(ends) - min(starts))
    flags = {flag: "; ".join(found) for flag, found in sorted(reasons.items())}
    return PointValues(point | {"flags": flags}, tenants)


def _figures(tenant: str, summary: Summary) -> Row:
    rate = summary.output_token_throughput
    latencies = {
        "ttft": summary.time_to_first_token,
        "itl": summary.inter_token_latency,
        "latency": summary.request_latency,
    }
    if units := {each.unit for each in latencies.values() if each} - {"ms"}:
        raise InputError(f"{tenant}: its summary has latencies in {units.pop()!r:.20}, not in ms")
    return {
        "tenant": tenant,
        # AIPerf leaves out a count of nothing.
        "requests": _count(summary.request_count) or 0,
        "failed_requests": _count(summary.error_request_count) or 0,
        "input_tokens": _count(summary.total_isl),
        "output_tokens": _count(summary.total_osl),
        "cached_tokens": _count(summary.total_usage_prompt_cache_read_tokens),
        "tokens_per_s_summed": rate.avg if rate else None,
        **{f"{name}_p50_ms": each and each.p50 for name, each in latencies.items()},
        **{f"{name}_p99_ms": each and each.p99 for name, each in latencies.items()},
    }


def _flags(summary: Summary, own: Row) -> Iterator[tuple[str, str]]:
    succeeded, failed, tokens = own["requests"], own["failed_requests"], own["output_tokens"]
    if failed > MAX_ERROR_RATE * (succeeded + failed):
        yield "errors", f"{failed} of {succeeded + failed} requests failed"
    if summary.was_cancelled or not summary.is_complete:
        yield "incomplete", "the load was not seen to run to its end"
    asked = summary.asked_length
    if asked and tokens is not None and tokens < MIN_OUTPUT_FRACTION * asked * succeeded:
        mean = tokens / succeeded
        yield "short_outputs", f"replies have {mean:.1f} tokens on average, not {asked}"


def _count(scalar: Scalar | None) -> int | None:
    return round(scalar.avg) if scalar else None


def _total(rows: Sequence[Row], name: str) -> float | None:
    values = [row[name] for row in rows]
    return None if None in values else sum(values)
