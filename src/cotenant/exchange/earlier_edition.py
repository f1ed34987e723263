"""Reads AIPerf's exports as version 0.1 did, so that every figure of its bundles is verified.

That version did not check that a load was reached, told workloads apart only by their model and
stated lengths, and read no settings from the summaries of AIPerf before 0.9.
"""

from collections.abc import Mapping
from dataclasses import replace

from cotenant.analysis.aiperf_files import ExportFiles
from cotenant.analysis.aiperf_stretches import points_among
from cotenant.analysis.aiperf_summary import Manifest, Summary, read_json
from cotenant.analysis.records import NS_PER_S, TenantLoad
from cotenant.analysis.tool_results import AskedLoad, ToolResult, Workload
from cotenant.exchange.entries import FURTHER_WORKLOAD, Entry, Row
from cotenant.exchange.tool_entries import draft_entry, finish_entries, stray_flags

NOT_CHECKED = (
    "version 0.1 imported it without checking that its load was reached and its records are "
    "complete; import its files again"
)


def read_as_earlier(exports: Mapping[str, ExportFiles], options: Row) -> list[Entry]:
    """Return the entries that version 0.1 made of these exports, with an import's options."""
    exports = {name: replace(files, must_be_whole=False) for name, files in exports.items()}
    groups = [
        [_as_earlier(each, exports[each.tenant]) for each in group]
        for group in points_among(exports, options["phase"])
    ]
    drafts = []
    for number, group in enumerate(groups, start=1):
        draft = draft_entry(number, group, options["given"], options["slo"], {}, checks_load=False)
        others = [each for other in groups if other is not group for each in other]
        point, run = draft.entry.point or {}, draft.entry.run
        point["flags"] |= stray_flags(group, others)
        stated = {k: v for k, v in run.settings.items() if k not in FURTHER_WORKLOAD}
        settings = {k: v for k, v in stated.items() if k not in draft.measured}
        entry = replace(draft.entry, run=replace(run, settings=settings))
        drafts.append(draft._replace(entry=entry, measured=[]))
    return finish_entries(drafts, [])


def _as_earlier(result: ToolResult, files: ExportFiles) -> ToolResult:
    summary = read_json(files.summary, Summary) or Summary()
    manifest = read_json(files.manifest, Manifest) or Manifest()
    asked, stated, load = result.asked, result.stated, result.load
    if load and not manifest.phase(result.phase):
        load = _timed_as_earlier(load, summary)
    if summary.input_config.loadgen or summary.input_config.endpoint.model_names:
        stated = stated and replace(stated, asked_length=None)
        if load:
            phase = replace(load.phase, duration_s=None)
            load = replace(load, phase=phase, asked_output_tokens=None)
        return replace(result, workload=Workload(), asked=None, stated=stated, load=load)
    if asked:
        configured = summary.input_config.phase(result.phase)
        if asked.arrival == "closed" and configured.type and configured.rate:
            asked = AskedLoad(configured.type, rate=configured.rate)
        limit = asked.concurrency if asked.arrival == "closed" else None
        asked = replace(asked, concurrency=limit, is_own=True)
    return replace(result, asked=asked, load=load)


def _timed_as_earlier(load: TenantLoad, summary: Summary) -> TenantLoad:
    """Take a phase's length from the summary's times, and not from its rates."""
    start_ns = load.requests[0].start_ns
    if summary.start_time and summary.end_time and len(summary.input_config.phases) <= 1:
        length = summary.end_time.replace(tzinfo=None) - summary.start_time.replace(tzinfo=None)
        start_ns = min(start_ns, load.phase.end_ns - round(length.total_seconds() * NS_PER_S))
    return replace(load, phase=replace(load.phase, start_ns=start_ns))
