"""Finds the files of AIPerf's exports, under whatever names they have, and reads their loads."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cotenant.benchmark.metrics.pod_output import RECORDS_FILE, parse_phase, read_records
from cotenant.benchmark.metrics.records import NS_PER_S, Phase, RequestTable, Spool, TenantLoad
from cotenant.common.errors import InputError
from cotenant.common.input_files import open_text, undecodable
from cotenant.common.validation import match_name
from cotenant.config.levels import level_of
from cotenant.exchange.tools.aiperf_summary import (
    MANIFEST_FILE,
    SUMMARY_FILE,
    Manifest,
    ManifestPhase,
    Summary,
    read_json,
)
from cotenant.exchange.tools.results import file_kind, why_nothing_in, why_unreadable

_PHASE_FILE = "phase.json"
# The folder in which an import stores the phases of one of cotenant's own runs.
KEPT_LEVELS = "levels"
_DEFAULT_NAME = Path(RECORDS_FILE).stem

MAX_RECORDS_BYTES = 8 * 2**30
MAX_LINE_BYTES = 16 * 2**20
_OWN_OPEN_LOOP = re.compile(r"scheduled\d+")


@dataclass(frozen=True)
class ExportFiles:
    """The paths of one AIPerf export. Any of the files may be absent."""

    records: Path
    summary: Path
    # None where several exports share a folder, since each overwrote the one before.
    manifest: Path | None = None
    # For one of cotenant's own runs, each level's folder with its records and `phase.json`.
    levels: Mapping[str, Path] = field(default_factory=dict)
    # False to verify what version 0.1 imported, which did not always notice that part was missing.
    must_be_whole: bool = True

    def phase_summary(self, phase: str) -> Path:
        """Return the path of the summary that covers one phase alone."""
        folder = self.summary.parent / "phases" / Path(phase).name
        renamed = folder / self.summary.name
        return renamed if renamed.is_file() else folder / SUMMARY_FILE

    def by_usual_name(self) -> dict[str, Path]:
        """Return the files that metrics come from, keyed by AIPerf's default names for them."""
        named = {RECORDS_FILE: self.records} if not self.levels else {}
        named[SUMMARY_FILE] = self.summary
        if self.manifest:
            named[MANIFEST_FILE] = self.manifest
            for folder in sorted(self.summary.parent.glob("phases/*/")):
                named[f"phases/{folder.name}/{SUMMARY_FILE}"] = self.phase_summary(folder.name)
        for level, folder in self.levels.items():
            for name in (RECORDS_FILE, _PHASE_FILE):
                named[f"{KEPT_LEVELS}/{level}/{name}"] = folder / name
        return {name: path for name, path in named.items() if path.is_file()}


def read_exports(folders: Sequence[Path], phase_name: str | None = None) -> list[TenantLoad]:
    """Return each tenant's load from its export folder.

    `phase_name` is needed where the folders hold several measured phases.
    """
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in folders]
    loads, source_of = [], dict[str, Path]()
    for folder, name in zip(folders, names, strict=True):
        load = _read_export(folder, name, phase_name)
        for request in load.requests:
            if request.request_id in source_of:
                raise InputError(
                    f"{source_of[request.request_id]} and {folder} hold the same requests; "
                    "give each tenant's folder once"
                )
            source_of[request.request_id] = folder
        loads.append(load)
    return loads


def read_phases(
    files: ExportFiles, tenant: str, only: str | None = None, spool: Spool | None = None
) -> dict[str, TenantLoad]:
    """Return each measured phase of one export, by name."""
    summary = read_json(files.summary, Summary)
    if files.levels:
        return _read_levels(files, tenant, only, summary)
    path = files.records
    records = read_records(_lines(path), str(path), Spool() if spool is None else spool)
    manifest = read_json(files.manifest, Manifest) or Manifest()
    measured = records.take(~records.is_warmup)
    if not (names := measured.phases):
        raise InputError(
            f"{path}, line {len(records) + 1}: the file ends before any measured request"
        )
    config = (summary or Summary()).input_config
    # A file that was cut between two phases has nothing of the later one.
    lost = [
        each.phase_name
        for each in manifest.phases
        if files.must_be_whole
        and each.total_request_count
        and each.phase_name not in records.phases
        and each.start_ns >= measured[0].start_ns
    ]
    loads = {}
    for name in [*lost, *names] if only is None else [match_name("phase", only, [*names, *lost])]:
        requests = records.take(slice(0)) if name in lost else records.in_phase(name)
        listed = manifest.phase(name)
        expected = _expected_records(listed, summary, len(measured) - len(requests))
        if files.must_be_whole and expected is not None and len(requests) != expected:
            raise InputError(
                f"{path}, line {len(records)}: the file ends with {len(requests)} records of the "
                f"phase {name!r}, but AIPerf counted {expected}; it was cut or edited"
            )
        if files.must_be_whole and _OWN_OPEN_LOOP.fullmatch(name) and config.phase(name).rate == 1:
            raise InputError(
                f"{path.parent} is from one of cotenant's open loops, whose schedule is not in "
                "AIPerf's files. Keep it in the run's folder export, beside the folder phases"
            )
        phase = _phase(name, requests, listed, summary, is_alone=len(names) == 1)
        loads[name] = TenantLoad(tenant, phase, requests, summary.asked_length if summary else None)
    return loads


def export_at(path: Path) -> ExportFiles:
    """Return the one export with records that a path names, or say why there is none."""
    found = exports_at(path)
    if len(found) > 1:
        names = ", ".join(each.records.name for each in found.values())
        raise InputError(f"{path} holds several exports; name one of {names}")
    for files in found.values():
        if files.levels or files.records.is_file():
            return files
        raise InputError(
            f"{path} has AIPerf's summary but not its records, {files.records.name}. "
            "`import` reads a summary alone"
        )
    if not os.path.exists(path):  # noqa: PTH110 - unlike pathlib, it never raises.
        raise InputError(f"{path} is not an AIPerf export folder: there is no such folder")
    if not path.is_dir():
        raise InputError(why_unreadable(path) or f"{path} is not a file of one of AIPerf's exports")
    inner = [str(each) for each in sorted(path.glob("*/")) if exports_in(each)]
    hint = f". These are: {', '.join(inner):.400}" if inner else ""
    raise InputError(
        why_nothing_in(path)
        or f"{path} is not an AIPerf export folder: it has no {RECORDS_FILE}{hint}"
    )


def exports_at(path: Path) -> dict[str, ExportFiles]:
    """Return a folder's exports, or the export that a file belongs to."""
    if os.path.isdir(path):  # noqa: PTH112 - unlike pathlib, it never raises.
        return exports_in(path)
    if not os.path.isfile(path):  # noqa: PTH113
        return {}
    found = exports_in(path.parent)
    name = path.stem.removesuffix("_aiperf")
    return {
        export_name: files
        for export_name, files in found.items()
        if path in (files.records, files.summary) or (export_name, path.suffix) == (name, ".csv")
    }


def exports_in(folder: Path) -> dict[str, ExportFiles]:
    """Return a folder's exports by the name that `--profile-export-file` gave each."""
    if of_run := _cotenant_export(folder.resolve()):
        return {_DEFAULT_NAME: of_run}
    records, summaries = dict[str, Path](), dict[str, Path]()
    for path in sorted(folder.glob("*.json*")):
        usual = {RECORDS_FILE: "aiperf_records", SUMMARY_FILE: "aiperf_summary"}.get(path.name)
        if (kind := usual or file_kind(path)) == "aiperf_records":
            records[path.stem] = path
        elif kind == "aiperf_summary":
            summaries[path.stem.removesuffix("_aiperf")] = path
    if len(records) == len(summaries) == 1:
        summaries = dict(zip(records, summaries.values(), strict=True))
    names = sorted(records | summaries)
    # A file that was cut too early to be known by its content is still found by its name.
    return {
        name: ExportFiles(
            records.get(name, folder / f"{name}.jsonl"),
            summaries.get(name) or _summary_named(folder, name),
            folder / MANIFEST_FILE if len(names) == 1 else None,
        )
        for name in names
    }


def _summary_named(folder: Path, name: str) -> Path:
    plain = folder / f"{name}.json"
    return plain if name != _DEFAULT_NAME and plain.is_file() else folder / f"{name}_aiperf.json"


def _cotenant_export(folder: Path) -> ExportFiles | None:
    """Return the export in a cotenant run's `export/TENANT` or `phases/LEVEL/TENANT`, or None.

    AIPerf's own files do not tell when an open loop's requests were due, but the run's phases do.
    """
    export = folder
    if (folder / _PHASE_FILE).is_file() and level_of(folder.parent.name):
        export = folder.parent.parent.parent / "export" / folder.name
        found = {folder.parent.name: folder}
    elif folder.parent.name == "export":
        found = {each.name: each / folder.name for each in folder.parent.parent.glob("phases/*/")}
    else:
        found = {each.name: each for each in folder.glob(f"{KEPT_LEVELS}/*/")}
    levels = {
        name: level_folder
        for name, level_folder in sorted(found.items())
        if level_of(name) and (level_folder / _PHASE_FILE).is_file()
    }
    if not levels:
        return None
    return ExportFiles(folder / RECORDS_FILE, export / SUMMARY_FILE, levels=levels)


def _read_levels(
    files: ExportFiles, tenant: str, only: str | None, summary: Summary | None
) -> dict[str, TenantLoad]:
    """Read the phases of one of cotenant's own runs exactly as the run read them."""
    asked = (summary.asked_length if summary else None) or 0
    loads = {}
    for name in [only] if only and only in files.levels else files.levels:
        folder = files.levels[name]
        paths = (folder / RECORDS_FILE, folder / _PHASE_FILE)
        present = {str(path.absolute()): path for path in paths if path.is_file()}
        loads[name] = replace(parse_phase(present, folder.name, asked), tenant=tenant)
    if only is None:
        return dict(sorted(loads.items(), key=lambda item: item[1].phase.start_ns))
    # AIPerf's own name for an open loop's phase is only a number.
    by_number = {load.requests[0].phase: name for name, load in loads.items() if load.requests}
    name = by_number.get(only) or match_name("phase", only, loads)
    return {name: loads[name]}


def _read_export(path: Path, tenant: str, phase_name: str | None) -> TenantLoad:
    loads = read_phases(export_at(path), tenant, phase_name)
    if len(loads) > 1:
        raise InputError(
            f"{path} holds several phases; choose one with --phase: {', '.join(loads)}"
        )
    return next(iter(loads.values()))


def _lines(path: Path) -> Iterator[bytes]:
    """Yield the lines of a file of records in UTF-8, within the limits on their size."""
    number = 1
    try:
        if path.stat().st_size > MAX_RECORDS_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_RECORDS_BYTES // 2**30} GiB")
        # An undecodable byte is escaped, and then fails to encode on the line that holds it.
        with path.open("rb") as raw, open_text(raw, "surrogateescape") as file:
            while line := file.readline(MAX_LINE_BYTES):
                if len(line) == MAX_LINE_BYTES:
                    limit = MAX_LINE_BYTES // 2**20
                    raise InputError(f"{path}, line {number}: longer than the limit of {limit} MiB")
                yield line.encode()
                number += 1
    except UnicodeError:
        raise undecodable(path, number) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _expected_records(
    listed: ManifestPhase | None, summary: Summary | None, in_other_phases: int
) -> int | None:
    """Return how many records AIPerf counted for a phase, or None if no file says."""
    if listed:
        return listed.total_request_count
    return None if summary is None or summary.records is None else summary.records - in_other_phases


def _phase(
    name: str,
    requests: RequestTable,
    listed: ManifestPhase | None,
    summary: Summary | None,
    is_alone: bool,
) -> Phase:
    """Return a phase's times, from the manifest, or else the summary, or else its requests."""
    start_ns, end_ns = requests[0].start_ns, int(requests.end_ns.max())
    if listed:
        start_ns, end_ns = listed.start_ns, listed.end_ns
    elif summary and summary.duration_s and is_alone:
        # AIPerf writes no manifest for a lone phase. The summary's times have no zone, so
        # they give only the length, which is counted back from the last response.
        if not summary.duration_s < end_ns / NS_PER_S:
            raise InputError(f"{SUMMARY_FILE}: its times and its rates cannot all be right")
        begun_ns = end_ns - round(summary.duration_s * NS_PER_S)
        start_ns = begun_ns if summary.request_throughput else min(start_ns, begun_ns)
    unfinished = summary is None or summary.was_cancelled or not summary.is_complete
    return Phase(
        start_ns=start_ns,
        end_ns=end_ns,
        duration_s=summary.input_config.phase(name).duration if summary else None,
        cancelled=unfinished or bool(listed and listed.was_cancelled),
    )
