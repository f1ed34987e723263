"""Finds the files that make up one of AIPerf's exports, under whatever names they have."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from cotenant.analysis.aiperf_records import RECORDS_FILE
from cotenant.analysis.aiperf_summary import MANIFEST_FILE, SUMMARY_FILE
from cotenant.analysis.result_files import file_kind
from cotenant.spec.levels import level_of

ACCOUNT_FILE = "phase.json"
# Where an import keeps the phases of one of cotenant's own runs.
KEPT_LEVELS = "levels"
_USUAL_NAME = Path(RECORDS_FILE).stem


@dataclass(frozen=True)
class ExportFiles:
    """Any of the files may be absent."""

    records: Path
    summary: Path
    # None where several exports share a folder, since each overwrote the one before.
    manifest: Path | None = None
    # For one of cotenant's own runs, each level's folder with its records and its account.
    levels: Mapping[str, Path] = field(default_factory=dict)
    # False to verify what version 0.1 imported, which did not always notice that part was missing.
    must_be_whole: bool = True

    def phase_summary(self, phase: str) -> Path:
        folder = self.summary.parent / "phases" / Path(phase).name
        renamed = folder / self.summary.name
        return renamed if renamed.is_file() else folder / SUMMARY_FILE

    def by_usual_name(self) -> dict[str, Path]:
        """Return the files that figures come from, by the names under which they read the same."""
        named = {RECORDS_FILE: self.records} if not self.levels else {}
        named[SUMMARY_FILE] = self.summary
        if self.manifest:
            named[MANIFEST_FILE] = self.manifest
            for folder in sorted(self.summary.parent.glob("phases/*/")):
                named[f"phases/{folder.name}/{SUMMARY_FILE}"] = self.phase_summary(folder.name)
        for level, folder in self.levels.items():
            for name in (RECORDS_FILE, ACCOUNT_FILE):
                named[f"{KEPT_LEVELS}/{level}/{name}"] = folder / name
        return {name: path for name, path in named.items() if path.is_file()}


def exports_in(folder: Path) -> dict[str, ExportFiles]:
    """Return a folder's exports by the name that `--profile-export-file` gave each."""
    if own := _own_export(folder.resolve()):
        return {_USUAL_NAME: own}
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


def exports_at(path: Path) -> dict[str, ExportFiles]:
    """Return a folder's exports, or the export that a file belongs to."""
    if os.path.isdir(path):  # noqa: PTH112 - unlike pathlib, it never raises.
        return exports_in(path)
    if not os.path.isfile(path):  # noqa: PTH113
        return {}
    found = exports_in(path.parent)
    name = path.stem.removesuffix("_aiperf")
    return {
        own: files
        for own, files in found.items()
        if path in (files.records, files.summary) or (own, path.suffix) == (name, ".csv")
    }


def _summary_named(folder: Path, name: str) -> Path:
    plain = folder / f"{name}.json"
    return plain if name != _USUAL_NAME and plain.is_file() else folder / f"{name}_aiperf.json"


def _own_export(folder: Path) -> ExportFiles | None:
    """Find the phases of a run's `export/TENANT` or `phases/LEVEL/TENANT`.

    AIPerf's own files do not tell when an open loop's requests were due, and the phases do.
    """
    export = folder
    if (folder / ACCOUNT_FILE).is_file() and level_of(folder.parent.name):
        export = folder.parent.parent.parent / "export" / folder.name
        found = {folder.parent.name: folder}
    elif folder.parent.name == "export":
        found = {each.name: each / folder.name for each in folder.parent.parent.glob("phases/*/")}
    else:
        found = {each.name: each for each in folder.glob(f"{KEPT_LEVELS}/*/")}
    levels = {
        name: own
        for name, own in sorted(found.items())
        if level_of(name) and (own / ACCOUNT_FILE).is_file()
    }
    if not levels:
        return None
    return ExportFiles(folder / RECORDS_FILE, export / SUMMARY_FILE, levels=levels)
