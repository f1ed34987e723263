"""Reads tenants' loads from AIPerf's export folders."""

import codecs
import json
import os
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from cotenant.analysis.aiperf_records import RECORDS_FILE, Timestamp, parse_records
from cotenant.analysis.records import NS_PER_S, Phase, Request, TenantLoad
from cotenant.errors import InputError
from cotenant.spec.validation import match_name
from cotenant.spec.yaml_input import decode_text, read_limited

MAX_RECORDS_BYTES = 8 * 2**30
MAX_LINE_BYTES = 16 * 2**20
_MAX_SUMMARY_BYTES = 64 * 2**20

T = TypeVar("T")


class _ManifestPhase(msgspec.Struct):
    phase_name: str
    start_ns: Timestamp
    end_ns: Timestamp
    total_request_count: int
    was_cancelled: bool = False


class _Manifest(msgspec.Struct):
    phases: list[_ManifestPhase] = []


class _ConfiguredPhase(msgspec.Struct):
    name: str
    duration: Annotated[float, msgspec.Meta(gt=0, le=1e7)] | None = None


class _Length(msgspec.Struct):
    mean: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    stddev: float = 0


class _Prompts(msgspec.Struct):
    osl: _Length | None = None


class _Dataset(msgspec.Struct):
    prompts: _Prompts | None = None


class _Config(msgspec.Struct):
    phases: list[_ConfiguredPhase] = []
    datasets: list[_Dataset] = []


class _Scalar(msgspec.Struct):
    avg: Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class _Summary(msgspec.Struct):
    input_config: _Config = msgspec.field(default_factory=_Config)
    completed_request_count: _Scalar | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    is_complete: bool = True
    was_cancelled: bool = False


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


def _read_export(folder: Path, tenant: str, phase_name: str | None) -> TenantLoad:
    path = folder / RECORDS_FILE
    if not os.path.isfile(path):  # noqa: PTH113 - unlike pathlib, it never raises.
        cause = f"it has no {RECORDS_FILE}" if os.path.isdir(folder) else "there is no such folder"  # noqa: PTH112
        raise InputError(f"{folder} is not an AIPerf export folder: {cause}")
    records = parse_records(_lines(path), str(path))
    summary = _read_json(folder / "profile_export_aiperf.json", _Summary)
    manifest = _read_json(folder / "phase_manifest.json", _Manifest) or _Manifest()

    name = _choose_phase(records, phase_name, path)
    requests = [request for request in records if request.phase == name]
    listed = next((phase for phase in manifest.phases if phase.phase_name == name), None)
    expected = _expected_records(listed, summary, records, name)
    if expected is not None and len(requests) != expected:
        raise InputError(
            f"{path}, line {len(records)}: the file ends with {len(requests)} records of the phase "
            f"{name!r}, but AIPerf counted {expected}; it was cut or edited"
        )
    return TenantLoad(
        tenant, _phase(name, requests, listed, summary), requests, _asked_length(summary)
    )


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


def _read_json(path: Path, shape: type[T]) -> T | None:
    if not path.exists():
        return None
    text = decode_text(read_limited(path, _MAX_SUMMARY_BYTES))
    try:
        # The standard parser names the line of a fault; msgspec then checks the shape.
        return msgspec.convert(json.loads(text), shape)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not whole JSON: {error.msg}") from None
    except (msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{path}: not as AIPerf writes it: {error}") from None


def _choose_phase(records: list[Request], wanted: str | None, path: Path) -> str:
    names = list(dict.fromkeys(request.phase for request in records if not request.is_warmup))
    if not names:
        raise InputError(
            f"{path}, line {len(records) + 1}: the file ends before any measured request"
        )
    if wanted is not None:
        return match_name("phase", wanted, names)
    if len(names) > 1:
        raise InputError(
            f"{path} holds several phases; choose one with --phase: {', '.join(names)}"
        )
    return names[0]


def _expected_records(
    listed: _ManifestPhase | None, summary: _Summary | None, records: list[Request], name: str
) -> int | None:
    if listed:
        return listed.total_request_count
    if summary and summary.completed_request_count:
        elsewhere = sum(not request.is_warmup and request.phase != name for request in records)
        return round(summary.completed_request_count.avg) - elsewhere
    return None


def _asked_length(summary: _Summary | None) -> int | None:
    """None unless one fixed length was asked of every reply."""
    datasets = summary.input_config.datasets if summary else []
    length = datasets[0].prompts.osl if len(datasets) == 1 and datasets[0].prompts else None
    return round(length.mean) if length and length.mean and not length.stddev else None


def _phase(
    name: str, requests: list[Request], listed: _ManifestPhase | None, summary: _Summary | None
) -> Phase:
    configured = summary.input_config.phases if summary else []
    start_ns, end_ns = requests[0].start_ns, max(request.end_ns for request in requests)
    if listed:
        start_ns, end_ns = listed.start_ns, listed.end_ns
    elif summary and summary.start_time and summary.end_time and len(configured) <= 1:
        # AIPerf writes no manifest for a lone phase. The summary's times have no zone, so
        # they give only the length, which is counted back from the last response.
        length = summary.end_time.replace(tzinfo=None) - summary.start_time.replace(tzinfo=None)
        start_ns = min(start_ns, end_ns - round(length.total_seconds() * NS_PER_S))
    unfinished = summary is None or summary.was_cancelled or not summary.is_complete
    return Phase(
        start_ns=start_ns,
        end_ns=end_ns,
        duration_s=next((phase.duration for phase in configured if phase.name == name), None),
        cancelled=unfinished or bool(listed and listed.was_cancelled),
    )
