"""A point from its tenants' summaries alone: no common window, and no pooled percentile."""

from collections.abc import Iterator, Sequence

from cotenant.analysis.point_values import PointValues
from cotenant.analysis.tool_results import Row, Stated, ToolResult
from cotenant.analysis.validity import MAX_ERROR_RATE, MIN_OUTPUT_FRACTION
from cotenant.errors import InputError

_COUNTS = ("requests", "failed_requests", "input_tokens", "output_tokens", "cached_tokens")


def summary_values(results: Sequence[ToolResult]) -> PointValues:
    tenants, reasons, of_device = {}, dict[str, list[str]](), Row()
    for each in results:
        if not each.stated:
            raise InputError(f"{each.tenant} has no summary that counts the requests of its load")
        tenants[each.tenant] = {"tenant": each.tenant} | each.stated.figures
        of_device = each.stated.figures | each.stated.of_device
        for flag, reason in _flags(each.stated):
            reasons.setdefault(flag, []).append(f"{each.tenant}: {reason}")
    rows = list(tenants.values())
    if len(rows) > 1:
        of_device = {name: _total(rows, name) for name in (*_COUNTS, "tokens_per_s_summed")}
        starts, ends = zip(*(each.span for each in results), strict=True)
        of_device["overlap_pct"] = 100 * (min(ends) - max(starts)) / (max(ends) - min(starts))
    flags = {flag: "; ".join(found) for flag, found in sorted(reasons.items())}
    return PointValues(of_device | {"flags": flags}, tenants)


def _flags(stated: Stated) -> Iterator[tuple[str, str]]:
    own, asked = stated.figures, stated.asked_length
    succeeded, failed, tokens = own["requests"], own["failed_requests"], own["output_tokens"]
    if failed > MAX_ERROR_RATE * (succeeded + failed):
        yield "errors", f"{failed} of {succeeded + failed} requests failed"
    if not stated.is_complete:
        yield "incomplete", "the load was not seen to run to its end"
    elif not succeeded + failed:
        yield "incomplete", "no request had ended when the load stopped"
    if asked and tokens is not None and tokens < MIN_OUTPUT_FRACTION * asked * succeeded:
        mean = tokens / succeeded
        yield "short_outputs", f"replies have {mean:.1f} tokens on average, not {asked}"


def _total(rows: Sequence[Row], name: str) -> float | None:
    values = [row[name] for row in rows]
    return None if None in values else sum(values)
