"""A point's values from other tools' results. `analyze` and `import` both use them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cotenant.analysis import service_level
from cotenant.analysis.point_values import PointValues, point_values
from cotenant.analysis.reached_load import ran_as_closed_loop, reached_load, why_not_reached
from cotenant.analysis.summary_values import summary_values
from cotenant.analysis.tool_results import AskedLoad, Row, ToolResult
from cotenant.analysis.validity import LOAD_NOT_REACHED
from cotenant.analysis.window import common_window
from cotenant.spec.goal import Goal

NO_TOKENS = "no_tokens"
_WITHOUT_TEXT = re.compile("embed|rank|pooling|image|video")
_OF_SERVICE = ("goodput_tokens_per_s", "slo_attainment_pct", "slo_met", "fairness")
TOKEN_COLUMNS = (
    *("output_tokens", "window_tokens", "edge_error_pct"),
    *("tokens_per_s", "tokens_per_s_summed", "tokens_per_s_span"),
    *("ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms"),
    *_OF_SERVICE,
)


class ResultValues(NamedTuple):
    point: Row
    tenants: dict[str, Row]
    # The load on each tenant, by the names of a point's columns; empty where nothing tells it.
    offered: list[Row]
    # False if any tenant's replies came whole.
    is_streamed: bool
    notes: list[str]


def result_values(results: Sequence[ToolResult], goal: Goal) -> ResultValues:
    """Return the values of the tenants of one point, from their records if they all have some."""
    has_records = all(each.load for each in results)
    offered, missed, notes = _loads(results)
    point, tenants = (
        _from_records(results, offered, goal) if has_records else summary_values(results)
    )
    if missed:
        point["flags"] = point["flags"] | {LOAD_NOT_REACHED: "; ".join(missed)}
        point["slo_met"] = None

    silent = [each for each in results if _has_no_tokens(each, tenants[each.tenant])]
    unstreamed = [
        each.tenant
        for each in results
        if each not in silent and tenants[each.tenant]["requests"]
        if not _has_token_times(each, tenants[each.tenant])
    ]
    notes += [
        f"{name}: its replies were not streamed, so it has no TTFT or ITL" for name in unstreamed
    ]
    reasons = [_why_no_tokens(each, tenants[each.tenant]) for each in silent]
    for each in silent:
        _clear(tenants[each.tenant], TOKEN_COLUMNS)
    if len(silent) == len(results):
        _clear(point, TOKEN_COLUMNS)
        kept = {
            flag: reason
            for flag, reason in point["flags"].items()
            if flag != "short_outputs" and not reason.endswith("have no token count")
        }
        point["flags"] = kept | {NO_TOKENS: "; ".join(reasons)}
    elif silent:
        _clear(point, _OF_SERVICE)
        notes += reasons
    return ResultValues(point, tenants, offered, not unstreamed, notes)


def _loads(results: Sequence[ToolResult]) -> tuple[list[Row], list[str], list[str]]:
    """Return the load on each tenant, the reasons why any was not reached, and notes."""
    measured = [(each, reached_load(each)) for each in results]
    are_closed = all(each.asked and ran_as_closed_loop(each.asked, own) for each, own in measured)
    offered, missed, notes = list[Row](), [], []
    for each, reached in measured:
        if (asked := each.asked) is None:
            offered.append({})
            continue
        if are_closed:
            served = reached.requests / (reached.duration_s or 1)
            notes.append(
                f"{each.tenant}: {asked.rate:g} requests/s were asked for, but its limit of "
                f"{asked.concurrency} in flight let only {served:.3g} through, so it ran as "
                f"a closed loop of {asked.concurrency}"
            )
            asked = AskedLoad("closed", asked.concurrency)
        if not asked.is_own and (reason := why_not_reached(asked, reached)):
            missed.append(f"{each.tenant}: {reason}")
        offered.append(_level(asked, reached.rate))
    return offered, missed, notes


def _level(asked: AskedLoad, reached_rate: float | None) -> Row:
    if asked.arrival == "closed":
        return {"arrival": "closed", "concurrency": asked.concurrency}
    # A trace or a ramp states no rate.
    rate = asked.rate if asked.rate is not None else reached_rate and float(f"{reached_rate:.3g}")
    if rate is None:
        return {}
    return {"arrival": asked.arrival, "request_rate_per_s": rate, "burstiness": asked.burstiness}


def _from_records(results: Sequence[ToolResult], offered: Sequence[Row], goal: Goal) -> PointValues:
    loads = [each.load for each in results if each.load]
    values = point_values(loads, goal=goal)
    if all(load.phase.is_open for load in loads):
        return values
    # An open loop's tenants get what they ask for, and the export does not say how much that is.
    parts = [own.get("concurrency") or 0 for own in offered]
    fairness = service_level.fairness(loads, common_window(loads), parts) if all(parts) else None
    return values._replace(point=values.point | {"fairness": fairness})


def _has_no_tokens(result: ToolResult, own: Row) -> bool:
    if result.asked and result.asked.is_own:
        return False
    if _WITHOUT_TEXT.search(result.workload.endpoint or ""):
        return True
    counts = [own["output_tokens"], own["tokens_per_s_summed"]]
    return bool(own["requests"]) and not any(counts) and (0 in counts or not own["ttft_p50_ms"])


def _has_token_times(result: ToolResult, own: Row) -> bool:
    """Allow for `vllm bench serve`, which always streams, but may be told to report no TTFT."""
    return own["ttft_p50_ms"] is not None or bool(result.stated and result.stated.is_streamed)


def _why_no_tokens(result: ToolResult, own: Row) -> str:
    endpoint, duration_s = result.workload.endpoint, reached_load(result).duration_s
    what = f"it is a run of {endpoint}" if endpoint else "no reply has a token"
    served = f"; it served {own['requests'] / duration_s:.3g} requests/s" if duration_s else ""
    return f"{result.tenant}: {what}, so it has no token rate, TTFT or ITL{served}"


def _clear(row: Row, names: Sequence[str]) -> None:
    row.update({name: None for name in names if name in row})
