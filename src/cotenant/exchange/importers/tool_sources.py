"""Reads all that one load tool wrote as one source, and reads it again from the stored files.

So that every value in a bundle of version 0.1 can be verified, AIPerf's exports can also be read as
that version did. It did not check that a load was reached, told workloads apart only by their model
and stated lengths, and read no settings from the summaries of AIPerf before 0.9.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

from cotenant.benchmark.metrics.records import NS_PER_S, TenantLoad
from cotenant.common.errors import InputError
from cotenant.common.input_files import open_text
from cotenant.exchange.entries import FURTHER_WORKLOAD, WORKLOAD, Entry, Lengths, Row, Source
from cotenant.exchange.importers.columns import ASSUMED_GPU, device_kind_among, mode_of
from cotenant.exchange.importers.tool_entries import Draft, draft_entry, finish_entries, stray_flags
from cotenant.exchange.tools.aiperf_export import ExportFiles, exports_in
from cotenant.exchange.tools.aiperf_points import points_among
from cotenant.exchange.tools.aiperf_summary import Manifest, Summary, read_json
from cotenant.exchange.tools.reading import FILE_READERS
from cotenant.exchange.tools.results import AskedLoad, ToolResult, Workload, group_by_time

NOT_CHECKED = (
    "version 0.1 imported it without checking that its load was reached and its records are "
    "complete; import its files again"
)

KEPT_AS_FILES = ("aiperf", *FILE_READERS)
# The version of the reading rules. Each import stores it, so that `verify` applies the same rules.
_EDITION = 2
_STORED_FILE = "result.json"


def read_folders(
    exports: Mapping[str, ExportFiles], given: Row, slo: Row, phase: str | None = None
) -> Source:
    """Read AIPerf's exports, which are keyed by tenant name, as one source."""
    groups = points_among(dict(sorted(exports.items())), phase)
    files = {tenant: export.by_usual_name() for tenant, export in exports.items()}
    return _source("aiperf", groups, files, {"given": given, "slo": slo, "phase": phase})


def read_result_files(
    kind: str, paths: Mapping[str, Path], given: Row, slo: Row, notes: Sequence[str] = ()
) -> Source:
    """Read the files of vllm bench serve or GuideLLM as a sweep."""
    results: dict[str, ToolResult] = {}
    for name, path in sorted(paths.items()):
        for each in FILE_READERS[kind](path, name):
            # A sweep's summary repeats its runs' files.
            results.setdefault(repr((each.times, each.asked, each.stated, each.workload)), each)
    ordered = sorted(results.values(), key=lambda each: each.span)
    together = [(one, other) for one, other in combinations(ordered, 2) if one.ran_with(other)]
    if _are_tenants(together, given):
        groups = group_by_time(ordered)
    else:
        groups = [[each] for each in ordered]
        notes = [*notes] + [
            f"{one.tenant} and {other.tenant} ran at the same time, and each is taken to have had "
            "a device to itself. For tenants of one device, give --set tenants=N"
            for one, other in together[:1]
        ]
    files = {name: {_STORED_FILE: path} for name, path in paths.items()}
    return _source(kind, groups, files, {"given": given, "slo": slo, "phase": None}, notes)


def read_again(kind: str, options: Row, folder_of: Callable[[str], Path]) -> Source:
    """Read a stored source from its kept files; `folder_of` finds their folder by its name."""
    folders = {name: folder_of(stored) for name, stored in options["folders"].items()}
    if kind == "aiperf":
        if "edition" not in options:
            with TemporaryDirectory() as scratch:
                exports = {
                    name: _only_export(_with_unicode_files(folder, Path(scratch, str(number))))
                    for number, (name, folder) in enumerate(folders.items())
                }
                return Source("", kind, _read_as_earlier(exports, options), options)
        exports = {name: _only_export(folder) for name, folder in folders.items()}
        source = read_folders(exports, options["given"], options["slo"], options["phase"])
    else:
        paths = {name: folder / _STORED_FILE for name, folder in folders.items()}
        source = read_result_files(kind, paths, options["given"], options["slo"])
    known = [Lengths(*each) for each in options.get("lengths", [])]
    return source.with_lengths(known) if source.with_lengths else source


def _are_tenants(together: Sequence[tuple[ToolResult, ToolResult]], given: Row) -> bool:
    """Tell whether results that ran at the same time shared a device, which no file says."""
    if "tenants" in given:
        return bool(given["tenants"] > 1)
    mode = mode_of(given.get("mode") or given.get("arm") or "")
    is_shared = bool(device_kind_among([mode])) and "exclusive" not in mode
    return is_shared and bool(together) and all(one.asked == other.asked for one, other in together)


def _only_export(folder: Path) -> ExportFiles:
    for files in exports_in(folder).values():
        return files
    raise InputError(f"{folder} has none of AIPerf's files")


def _source(
    kind: str,
    groups: Sequence[Sequence[ToolResult]],
    files: Mapping[str, Mapping[str, Path]],
    options: Row,
    notes: Sequence[str] = (),
) -> Source:
    """Return the source of these results. Each group holds the tenants of one point."""
    given, used = options["given"], {each.tenant for group in groups for each in group}
    artifact_folders = {
        tenant: _artifact_folder(paths) for tenant, paths in files.items() if tenant in used
    }
    drafts = []
    for number, group in enumerate(groups, start=1):
        artifacts = {
            f"{artifact_folders[each.tenant]}/{name}": path
            for each in group
            for name, path in files[each.tenant].items()
        }
        drafts.append(draft := draft_entry(number, group, given, options["slo"], artifacts))
        if (kind == "aiperf" or len(group) > 1) and draft.entry.point:
            others = [each for other in groups if other is not group for each in other]
            draft.entry.point["flags"] |= stray_flags(group, others)
    if "device_kind" not in given and not device_kind_among([drafts[0].entry.run.mode]):
        notes = [*notes, ASSUMED_GPU]
    numbers = [f"{key} {given[key]}" for key in ("round", "trial") if key in given]
    tool = None if kind == "aiperf" else groups[0][0].versions["load_tool"]
    labels = [tool, given.get("arm") or given.get("mode"), *numbers, options["phase"]]
    top_folders = ", ".join(sorted({tenant.partition("/")[0] for tenant in files}))
    name = f"{top_folders:.200} ({', '.join(filter(None, labels))})".removesuffix(" ()")
    unfinished = Source(
        name, kind, [], options | {"folders": artifact_folders, "edition": _EDITION}, notes=notes
    )
    return _finished(unfinished, drafts, [])


def _finished(unfinished: Source, drafts: Sequence[Draft], known: Sequence[Lengths]) -> Source:
    """Return the source with its entries, whose measured lengths are matched to `known`."""
    entries = finish_entries(drafts, known)
    return replace(
        unfinished,
        entries=entries,
        options=unfinished.options | {"lengths": [list(each) for each in known]},
        notes=[*_notes(entries, drafts), *unfinished.notes],
        with_lengths=partial(_finished, unfinished, drafts),
    )


def _notes(entries: Sequence[Entry], drafts: Sequence[Draft]) -> Iterator[str]:
    """Yield the notes to print for each entry: its tenants, its flags and how it was read."""
    for entry, draft in zip(entries, drafts, strict=True):
        point = entry.point or {}
        basis = "" if entry.loads else "; from a summary, without records of single requests"
        yield f"{entry.what}: {', '.join(entry.cells['phases'])}{basis}"
        yield from draft.notes
        yield from (f"flagged {flag}: {reason}" for flag, reason in point["flags"].items())
    keys = (*WORKLOAD, *FURTHER_WORKLOAD)
    settings = [entry.run.settings for entry in entries]
    if differing := [key for key in keys if len({each.get(key) for each in settings}) > 1]:
        yield f"they differ in {', '.join(differing)}, so they are stored and compared apart"


def _artifact_folder(files: Mapping[str, Path]) -> str:
    """Name a folder for the files after their contents, so that no later import overwrites them."""
    digest = hashlib.sha256()
    for path in files.values():
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"imported/{digest.hexdigest()[:16]}"


def _read_as_earlier(exports: Mapping[str, ExportFiles], options: Row) -> list[Entry]:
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


def _with_unicode_files(folder: Path, copy: Path) -> Path:
    """Return an export's folder or, if any of its files is not Unicode text, a converted `copy`.

    Version 0.1 accepted such files: it read JSON as cp1252, and replaced bad bytes in records.
    """
    to_convert = [path for path in folder.rglob("*.json*") if not _is_unicode(path)]
    if not to_convert:
        return folder
    shutil.copytree(folder, copy, copy_function=shutil.copyfile)
    for path in to_convert:
        with path.open("rb") as raw, open_text(raw, "replace") as text:
            if path.suffix == ".json" and text.encoding.startswith("utf-8"):
                text.reconfigure(encoding="cp1252", errors="replace")
            with (copy / path.relative_to(folder)).open("w", encoding="utf-8") as converted:
                shutil.copyfileobj(text, converted)
    return copy


def _is_unicode(path: Path) -> bool:
    try:
        with path.open("rb") as raw, open_text(raw, "strict") as text:
            while text.read(2**20):
                pass
    except UnicodeError:
        return False
    return True


def _as_earlier(result: ToolResult, files: ExportFiles) -> ToolResult:
    """Return the result without the settings and checks that version 0.1 did not have."""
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
