"""Parses the files from our pod programs: the records of a load phase, and telemetry samples."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from cotenant.benchmark.metrics.aiperf_records import (
    LAST_NS,
    RECORDS_FILE,
    Timestamp,
    parse_records,
    read_records,
)
from cotenant.benchmark.metrics.records import Phase, Request, Spool, TenantLoad
from cotenant.common.errors import InputError
from cotenant.common.strict_json import decode_json

T = TypeVar("T")
_MAX_PHASE_S = 1e7


class Sample(msgspec.Struct):
    """One telemetry sample of a device, or of a tenant on it.

    `missing` gives the reason for each reading that failed.
    """

    time_ns: Timestamp
    device: str
    tenant: str | None
    values: dict[str, float]
    missing: dict[str, str]
    details: dict[str, Any] | None = None


def parse_phase(
    files: Mapping[str, bytes | Path], tenant: str, asked_output_tokens: int
) -> TenantLoad:
    """Parse one tenant's load from a phase's files, which are given by name.

    A records file that is given as a path is spooled to disk, so that it need not fit in memory.
    """
    records_name, summary_name = (
        _find(files, tenant, name) for name in (RECORDS_FILE, "phase.json")
    )
    records, summary = files[records_name], files[summary_name]
    requests: Sequence[Request]
    if isinstance(records, Path):
        with records.open("rb") as lines:
            requests = read_records(lines, records_name, Spool())
    else:
        requests = parse_records(records.splitlines(), records_name)
    summary = summary.read_bytes() if isinstance(summary, Path) else summary
    phase = _decode(summary, Phase, summary_name, 1)
    times_ns = (phase.start_ns, phase.end_ns, *(phase.due_ns or ()))
    if not all(0 < each <= LAST_NS for each in times_ns) or not (
        0 <= (phase.duration_s or 0) <= _MAX_PHASE_S and 0 <= (phase.sent or 0) < 2**31
    ):
        raise InputError(f"{summary_name}: its times or its count cannot be right")
    return TenantLoad(tenant, phase, requests, asked_output_tokens)


def parse_samples(content: bytes, source: str) -> Iterator[Sample]:
    """Yield the sample on each line of a collector's batch. Errors name the file as `source`."""
    for number, line in enumerate(content.splitlines(), start=1):
        yield _decode(line, Sample, source, number)


def _find(files: Mapping[str, object], tenant: str, name: str) -> str:
    """Return the path of a tenant's file among a phase's files."""
    for path in files:
        if path.endswith(f"/{tenant}/{name}"):
            return path
    raise InputError(f"the load pod handed over no {name} for {tenant}")


def _decode(line: bytes, shape: type[T], source: str, number: int) -> T:
    try:
        return decode_json(line, shape)
    except ValueError as error:
        raise InputError(f"{source}, line {number}: {error}") from None
