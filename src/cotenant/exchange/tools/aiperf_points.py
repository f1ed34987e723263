"""Finds AIPerf's exports, and sorts their phases into points by when they ran."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path

from cotenant.benchmark.metrics.records import NS_PER_S, Spool, TenantLoad
from cotenant.common.errors import InputError
from cotenant.common.validation import match_name
from cotenant.config.levels import level_of
from cotenant.exchange.tools.aiperf_export import KEPT_LEVELS, ExportFiles, exports_in, read_phases
from cotenant.exchange.tools.aiperf_summary import (
    ConfiguredPhase,
    Manifest,
    Scalar,
    Summary,
    read_json,
)
from cotenant.exchange.tools.results import (
    AskedLoad,
    SummaryMetrics,
    ToolResult,
    gamma_arrival,
    group_by_time,
)

MAX_DEPTH = 5
MAX_FOLDERS = 5000
_ARRIVALS = {"concurrency": "closed", "fixed_schedule": "trace"}


def folders_under(root: Path) -> Iterator[tuple[Path, dict[str, ExportFiles]]]:
    """Yield each folder that may hold results, with AIPerf's exports in it."""
    for count, (name, inner, _) in enumerate(os.walk(root), start=1):
        if count > MAX_FOLDERS:
            raise InputError(f"{root}: past the limit of {MAX_FOLDERS} folders")
        folder = Path(name)
        yield folder, (exports := exports_in(folder))
        # Skip the folders of phases, since the export or the run's exports already hold them.
        is_run = "export" in inner and any(map(exports_in, folder.glob("export/*/")))
        covered = {"phases", KEPT_LEVELS} if exports or is_run else set()
        covered |= {"warmup"} if folder.name == "phases" else set()
        is_deepest = len(folder.relative_to(root).parts) >= MAX_DEPTH
        inner[:] = [] if is_deepest else sorted(set(inner) - covered)


def points_among(
    exports: Mapping[str, ExportFiles], phase: str | None = None
) -> list[list[ToolResult]]:
    """Group the exports' phases into points, the earliest first.

    Phases that ran at the same time are the tenants of one point.
    """
    spool = Spool()
    found = [each for name, files in exports.items() for each in _phases(name, files, phase, spool)]
    _require_distinct(found)
    if len(exports) > 1 and not all(each.times for each, _ in found):
        return group_by_time(
            [replace(each, times=_wall_times(each, summary)) for each, summary in found]
        )
    return group_by_time([each for each, _ in found])


def result_of(
    tenant: str, phase: str, export: Summary | None, load: TenantLoad | None
) -> ToolResult:
    """Return one phase of an export, with what the export's summary says was asked for."""
    config = (export or Summary()).input_config
    version = export.aiperf_version if export else None
    return ToolResult(
        tenant,
        phase,
        config.workload,
        _asked(config.phase(phase), load),
        None,
        load,
        (load.phase.start_ns / NS_PER_S, load.phase.end_ns / NS_PER_S) if load else None,
        {"load_tool": "AIPerf"} | ({"aiperf": version} if version else {}),
    )


def _phases(
    tenant: str, files: ExportFiles, wanted: str | None, spool: Spool
) -> Iterator[tuple[ToolResult, Summary | None]]:
    """Yield each measured phase, with the summary that covers it alone."""
    export = read_json(files.summary, Summary)
    if files.levels:
        for name, load in read_phases(files, tenant, wanted).items():
            yield result_of(tenant, name, export, load), None
        return
    manifest = read_json(files.manifest, Manifest) or Manifest()
    loads = read_phases(files, tenant, spool=spool) if files.records.exists() else {}
    configured = export.input_config.phases if export else []
    names = [*loads] or [each.name for each in configured if each.is_measured] or ["profiling"]
    for name in [match_name("phase", wanted, names)] if wanted else names:
        summary_path = files.phase_summary(name)
        summary = (
            export
            if len(names) == 1
            else read_json(summary_path, Summary)
            if files.manifest
            else None
        )
        if not (summary or loads):
            raise InputError(
                f"{summary_path.parents[2]} has several phases, but neither records nor "
                f"{summary_path}"
            )
        result = result_of(tenant, name, export, loads.get(name))
        if not loads and (timed := manifest.phase(name)):
            result = replace(result, times=(timed.start_ns / NS_PER_S, timed.end_ns / NS_PER_S))
        stated = _stated(tenant, name, summary, export or summary) if summary else None
        yield replace(result, stated=stated), summary


def _asked(phase: ConfiguredPhase, load: TenantLoad | None) -> AskedLoad | None:
    """Return the load that AIPerf was asked to apply in a phase, or None if nothing says."""
    level = level_of(phase.name)
    if load and load.phase.due_ns is not None:
        rate = len(load.phase.due_ns) / load.phase.duration_s if load.phase.duration_s else None
        return AskedLoad(level.arrival if level else "poisson", rate=rate, is_own=True)
    if load and load.phase.generator:
        return AskedLoad("closed", load.phase.generator.concurrency, is_own=True)
    # Only cotenant's own `phase.json` says how many requests were sent.
    is_own = bool(load and load.phase.sent is not None)
    arrival, burstiness = _ARRIVALS.get(phase.type or "", phase.type), None
    # Earlier runs of ours made a closed loop from a fast constant rate with a limit.
    if arrival == "closed" or (level and level.concurrency and phase.concurrency):
        return AskedLoad("closed", phase.concurrency or 1, ramp_s=phase.ramp_s, is_own=is_own)
    if arrival == "gamma":
        arrival, burstiness = gamma_arrival(phase.smoothness)
    if not (arrival and (phase.rate or phase.rate_series or arrival == "trace")):
        return None
    rate = None if arrival == "trace" else phase.rate
    return AskedLoad(arrival, phase.concurrency, rate, burstiness, phase.ramp_s)


def _stated(tenant: str, phase: str, summary: Summary, export: Summary) -> SummaryMetrics | None:
    """Return the metrics in a phase's `summary`, or None if it counts no request.

    `export` is the summary of the whole export, which holds the settings.
    """
    if not (summary.request_count or summary.error_request_count):
        return None
    rate, duration_s = summary.output_token_throughput, summary.duration_s
    latencies = {
        "ttft": summary.time_to_first_token,
        "itl": summary.inter_token_latency,
        "latency": summary.request_latency,
    }
    if units := {each.unit for each in latencies.values() if each} - {"ms"}:
        raise InputError(f"{tenant}: its summary has latencies in {units.pop()!r:.20}, not in ms")
    # AIPerf omits a count that is zero.
    requests = _count(summary.request_count) or 0
    figures = {
        "requests": requests,
        "failed_requests": _count(summary.error_request_count) or 0,
        "input_tokens": _count(summary.total_isl),
        "output_tokens": _count(summary.total_osl),
        "cached_tokens": _count(summary.total_usage_prompt_cache_read_tokens),
        "tokens_per_s_summed": rate.avg if rate else None,
        **{f"{name}_p50_ms": each and each.p50 for name, each in latencies.items()},
        **{f"{name}_p99_ms": each and each.p99 for name, each in latencies.items()},
    }
    duration_s = duration_s if duration_s and 1e-6 < duration_s < 1e9 else None
    limit_s = export.input_config.phase(phase).duration
    mean_ms = summary.request_latency.avg if summary.request_latency else None
    return SummaryMetrics(
        figures,
        duration_s,
        mean_in_flight=requests * mean_ms / 1000 / duration_s if mean_ms and duration_s else None,
        # A limit on the number of requests may have ended the phase before its time limit.
        time_limit_s=limit_s if limit_s and limit_s <= (duration_s or 0) else None,
        is_complete=export.is_complete and not export.was_cancelled,
        asked_length=export.asked_length,
    )


def _count(scalar: Scalar | None) -> int | None:
    return round(scalar.avg) if scalar else None


def _wall_times(result: ToolResult, summary: Summary | None) -> tuple[float, float]:
    """Return a phase's start and end in seconds, from its summary.

    A summary's times have no zone, so they can be compared only with those of another summary.
    """
    if not (summary and summary.start_time and summary.end_time):
        raise InputError(f"{result.tenant} does not say when it ran; import it by itself")
    return _seconds(summary.start_time), _seconds(summary.end_time)


def _seconds(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _require_distinct(found: Sequence[tuple[ToolResult, Summary | None]]) -> None:
    """Refuse two exports of the same requests, such as a folder and its copy."""
    for (one, summary), (other, other_summary) in combinations(found, 2):
        loads = [each.load for each in (one, other) if each.load and each.load.requests]
        firsts = [load.requests[0].request_id for load in loads]
        if (summary and summary.start_time and summary == other_summary) or len(set(firsts)) < len(
            firsts
        ):
            raise InputError(
                f"{one.tenant} and {other.tenant} hold the same requests; give each folder once"
            )
