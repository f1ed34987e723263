"""The formulas that both the views and Python compute, each with its SQL next to its Python.

Python needs them because `verify` judges a bundle without a database, and because a point is
flagged before any view shows it. A view calls a `*_sql` function as `{{ name_sql(...) }}`, with SQL
expressions as arguments. `tests/integration/warehouse/test_formulas.py` checks that the two agree.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from statistics import fmean
from typing import Any

# The bits of NVML's clock event mask that mean that power or heat has held the clocks down.
THROTTLE_REASONS = {
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
}
THROTTLED_MASK = sum(THROTTLE_REASONS.values())
# A busy GPU normally runs into its power cap, so that reason alone is no sign of overheating.
OVERHEATED_MASK = THROTTLED_MASK & ~THROTTLE_REASONS["power_cap"]

# A sample of CPU use covers the second before it, so a window's first second is skipped.
CPU_SAMPLE_S = 1

FAULT_VERDICTS_WORST_FIRST = (
    "fatal",
    "disturbed",
    "slowed",
    "survived",
    "isolated",
    "node_fault",
    "inconclusive",
    "not_applicable",
)

_EPOCH = datetime.fromtimestamp(0, UTC)
_SECONDS_PER_HOUR = 3600


def cost_per_million_tokens(per_hour: float | None, tokens_per_s: float | None) -> float | None:
    """Return the cost of a million tokens on a device with this hourly price and throughput."""
    return per_hour * 1e6 / _SECONDS_PER_HOUR / tokens_per_s if per_hour and tokens_per_s else None


def price_per_hour_sql(settings: str) -> str:
    """Return SQL for the device's hourly price in a run's settings, or NULL if none was given."""
    return f"nullif(({settings} ->> 'price_per_hour')::float8, 0)"


def cost_per_million_tokens_sql(settings: str, tokens_per_s: str) -> str:
    per_hour = price_per_hour_sql(settings)
    return f"{per_hour} * 1e6 / {_SECONDS_PER_HOUR} / nullif({tokens_per_s}, 0)"


def total_sql(column: str) -> str:
    """Return SQL for the sum of a column over a group, which is NULL if any value is."""
    return f"(CASE WHEN count(*) = count({column}) THEN sum({column}) END)"


def cache_hit_pct(point: Mapping[str, Any], tenants: Sequence[Mapping[str, Any]]) -> float | None:
    """Return the percentage of a point's prompt tokens that came from the prefix cache.

    It is taken from an imported summary, or else the requests' usage, or else the engines'
    counters.
    """
    if (stated := point["stated_cache_hit_pct"]) is not None:
        return float(stated)
    if point["cached_tokens"] is not None and point["input_tokens"]:
        return float(100 * point["cached_tokens"] / point["input_tokens"])
    hits, queries = (
        [count for row in tenants if (count := row[f"prefix_cache_{kind}_tokens"]) is not None]
        for kind in ("hit", "query")
    )
    return 100 * sum(hits) / sum(queries) if hits and sum(queries) else None


def cache_hit_pct_sql(point: str) -> str:
    return f"""coalesce(
        {point}.stated_cache_hit_pct,
        100.0::float8 * {point}.cached_tokens / nullif({point}.input_tokens, 0),
        (SELECT 100 * sum(o.prefix_cache_hit_tokens)::float8
                / nullif(sum(o.prefix_cache_query_tokens), 0)::float8
         FROM store.tenant_points o WHERE o.point_id = {point}.point_id))"""


def time_of(time_ns: int) -> datetime:
    """Convert Unix nanoseconds to a UTC time, truncated to microseconds as in Postgres."""
    return _EPOCH + timedelta(microseconds=time_ns // 1000)


def timestamp_sql(time_ns: str) -> str:
    return f"timestamptz 'epoch' + {time_ns} / 1000 * interval '1 microsecond'"


def sample_window(
    point: Mapping[Any, Any], clock_offset_ms: float | None
) -> tuple[datetime, datetime]:
    """Return the start and end of a point's window by the clock that stamped the device's samples.

    A window is timed by the load generator, whose node's clock may be `clock_offset_ms` ahead.
    """
    offset = timedelta(milliseconds=clock_offset_ms or 0)
    return time_of(point["window_start_ns"]) - offset, time_of(point["window_end_ns"]) - offset


def in_sample_window_sql(start: str, end: str, clock_offset_ms: str, skip_s: int = 0) -> str:
    """Return the SQL condition that the sample `s` is from `skip_s` seconds past `start` to `end`.

    Both times are first shifted by `clock_offset_ms` to the clock that stamped the samples.
    """
    offset = f"coalesce({clock_offset_ms}, 0) * interval '1 millisecond'"
    first = f"{start} + interval '{skip_s} second'" if skip_s else start
    return f"s.sampled_at BETWEEN {first} - {offset} AND {end} - {offset}"


def throttled_pct(samples: Iterable[Mapping[str, Any]], reasons: int) -> float | None:
    """Return the percentage of a GPU's samples with any of the NVML throttle bits in `reasons`."""
    masks = [mask for sample in samples if (mask := sample["clock_event_mask"]) is not None]
    return 100 * fmean(bool(mask & reasons) for mask in masks) if masks else None


def throttled_pct_sql(point: str, clock_offset_ms: str, reasons: int) -> str:
    share = f"100 * avg((s.clock_event_mask & {reasons} <> 0)::integer)::float8"
    return _over_device_samples_sql(share, point, clock_offset_ms)


def other_cpu_cores(samples: Iterable[Mapping[str, Any]], start: datetime) -> float | None:
    """Return the mean CPU cores that programs other than the tenants used in a window.

    Samples of the first second after `start` are skipped, since each covers the second before it.
    """
    first = start + timedelta(seconds=CPU_SAMPLE_S)
    readings = (sample["other_cpu_cores"] for sample in samples if sample["sampled_at"] >= first)
    cores = [reading for reading in readings if reading is not None]
    return fmean(cores) if cores else None


def other_cpu_cores_sql(point: str, clock_offset_ms: str) -> str:
    return _over_device_samples_sql("avg(s.other_cpu_cores)", point, clock_offset_ms, CPU_SAMPLE_S)


def throttle_reasons_sql() -> str:
    """Return a VALUES list with the bit and the name of each throttle reason."""
    return "VALUES " + ", ".join(f"({bit}, '{name}')" for name, bit in THROTTLE_REASONS.items())


def fault_verdict_rank_sql(verdict: str) -> str:
    """Return SQL for the position of a fault trial's verdict, with the worst verdict first."""
    verdicts = ", ".join(f"'{name}'" for name in FAULT_VERDICTS_WORST_FIRST)
    return f"array_position(ARRAY[{verdicts}], {verdict})"


def _over_device_samples_sql(
    aggregate: str, point: str, clock_offset_ms: str, skip_s: int = 0
) -> str:
    """Return a subquery that aggregates the whole-device samples `s` inside a point's window."""
    start, end = (timestamp_sql(f"{point}.window_{edge}_ns") for edge in ("start", "end"))
    return f"""(SELECT {aggregate} FROM store.device_samples s
        WHERE (s.run_id, s.device, s.tenant) = ({point}.run_id, {point}.device, '')
          AND {in_sample_window_sql(start, end, clock_offset_ms, skip_s)})"""
