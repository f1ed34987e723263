"""Reads tenants' loads from AIPerf's export folders."""

import codecs
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from cotenant.analysis.aiperf_records import RECORDS_FILE, read_records
from cotenant.analysis.aiperf_summary import (
    MANIFEST_FILE,
    SUMMARY_FILE,
    Manifest,
    ManifestPhase,
    Summary,
    read_json,
)
from cotenant.analysis.records import NS_PER_S, Phase, TenantLoad
from cotenant.analysis.request_spool import Spool
from cotenant.analysis.request_table import RequestTable
from cotenant.errors import InputError
from cotenant.spec.validation import match_name

MAX_RECORDS_BYTES = 8 * 2**30
MAX_LINE_BYTES = 16 * 2**20


def read_exports(folders: Sequence[Path], phase_name: str | None = None) -> list[TenantLoad]:
    """One folder per tenant. `phase_name` is needed where they hold several measured phases."""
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
    folder: Path, tenant: str, only: str | None = None, spool: Spool | None = None
) -> dict[str, TenantLoad]:
    """Each measured phase of one folder, by name."""
    path = folder / RECORDS_FILE
    if not os.path.isfile(path):  # noqa: PTH113 - unlike pathlib, it never raises.
        cause = f"it has no {RECORDS_FILE}" if os.path.isdir(folder) else "there is no such folder"  # noqa: PTH112
        raise InputError(f"{folder} is not an AIPerf export folder: {cause}")
    records = read_records(_lines(path), str(path), Spool() if spool is None else spool)
    summary = read_json(folder / SUMMARY_FILE, Summary)
    manifest = read_json(folder / MANIFEST_FILE, Manifest) or Manifest()
    measured = records.take(~records.is_warmup)
    if not (names := measured.phases):
        raise InputError(
            f"{path}, line {len(records) + 1}: the file ends before any measured request"
        )
    loads = {}
    for name in names if only is None else [match_name("phase", only, names)]:
        requests = records.in_phase(name)
        listed = manifest.phase(name)
        expected = _expected_records(listed, summary, measured, name)
        if expected is not None and len(requests) != expected:
            raise InputError(
                f"{path}, line {len(records)}: the file ends with {len(requests)} records of the "
                f"phase {name!r}, but AIPerf counted {expected}; it was cut or edited"
            )
        phase = _phase(name, requests, listed, summary)
        loads[name] = TenantLoad(tenant, phase, requests, summary.asked_length if summary else None)
    return loads


def _read_export(folder: Path, tenant: str, phase_name: str | None) -> TenantLoad:
    loads = read_phases(folder, tenant, phase_name)
    if len(loads) > 1:
        raise InputError(
            f"{folder / RECORDS_FILE} holds several phases; choose one with --phase: "
            f"{', '.join(loads)}"
        )
    return next(iter(loads.values()))


def _lines(path: Path) -> Iterator[bytes]:
    try:
        if path.stat().st_size > MAX_RECORDS_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_RECORDS_BYTES // 2**30} GiB")
        with path.open("rb") as raw:
            is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if is_utf16 else "utf-8"
        with path.open(encoding=encoding, errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), start=1):
                if len(line) == MAX_LINE_BYTES:
                    limit = MAX_LINE_BYTES // 2**20
                    raise InputError(f"{path}, line {number}: longer than the limit of {limit} MiB")
                yield line.encode()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _expected_records(
    listed: ManifestPhase | None, summary: Summary | None, measured: RequestTable, name: str
) -> int | None:
    if listed:
        return listed.total_request_count
    if summary and summary.completed_request_count:
        elsewhere = len(measured) - len(measured.in_phase(name))
        return round(summary.completed_request_count.avg) - elsewhere
    return None


def _phase(
    name: str, requests: RequestTable, listed: ManifestPhase | None, summary: Summary | None
) -> Phase:
    configured = summary.input_config.phases if summary else []
    start_ns, end_ns = requests[0].start_ns, int(requests.end_ns.max())
    if listed:
        start_ns, end_ns = listed.start_ns, listed.end_ns
    elif summary and summary.start_time and summary.end_time and len(configured) <= 1:
        # AIPerf writes no manifest for a lone phase. The summary's times have no zone, so
        # they give only the length, which is counted back from the last response.
        length = summary.end_time.replace(tzinfo=None) - summary.start_time.replace(tzinfo=None)
        if (begun_ns := end_ns - round(length.total_seconds() * NS_PER_S)) <= 0:
            raise InputError(f"{SUMMARY_FILE}: its start_time and end_time cannot both be right")
        start_ns = min(start_ns, begun_ns)
    unfinished = summary is None or summary.was_cancelled or not summary.is_complete
    return Phase(
        start_ns=start_ns,
        end_ns=end_ns,
        duration_s=next((phase.duration for phase in configured if phase.name == name), None),
        cancelled=unfinished or bool(listed and listed.was_cancelled),
    )
