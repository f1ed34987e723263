"""Reads `cluster_job_log`, the JSON list of jobs of Microsoft's Philly trace."""

from collections import Counter
from datetime import UTC, datetime

import msgspec
import numpy as np

from cotenant.errors import InputError
from cotenant.planning.burst.job_states import NEVER_RAN, NOT_COMPLETED, notes_on_jobs
from cotenant.planning.burst.jobs import JobFile, Jobs
from cotenant.spec.burst_options import MAX_JOBS

_UNTIMED = "lack a start, or an end that is not before it"


class _Server(msgspec.Struct):
    gpus: list[msgspec.Raw]


class _Attempt(msgspec.Struct):
    detail: list[_Server]
    start_time: str | None = None
    end_time: str | None = None


class _Job(msgspec.Struct):
    status: str
    attempts: list[_Attempt]
    submitted_time: str | None


def read_philly(text: str, source: str, completed_only: bool) -> JobFile:
    def where(entry: int, key: str) -> str:
        return f"{source}, entry {entry}, key {'attempts' if key == 'gpus' else key}"

    try:
        entries = msgspec.json.decode(text, type=list[_Job])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{source} is not a Philly cluster_job_log: {error}") from None
    if len(entries) > MAX_JOBS:
        raise InputError(f"{source}: past the limit of {MAX_JOBS} jobs")
    rows, left_out = [], Counter[str]()
    for entry, job in enumerate(entries, 1):
        try:
            if not _has_passed(job) and completed_only:
                left_out[NOT_COMPLETED] += 1
            elif row := _row(job, job.attempts if completed_only else _timed(job.attempts)):
                rows.append((*row, entry))
            else:
                left_out[_UNTIMED if job.attempts else NEVER_RAN] += 1
        except ValueError as error:
            raise InputError(where(entry, str(error))) from None
    notes = notes_on_jobs(source, len(rows), left_out)
    submitted, seconds, gpus, lines = np.array(rows, np.float64).T.copy()
    arrival = (submitted - submitted.min()) / 3600
    jobs = Jobs.of_gpus(arrival, seconds / 3600, gpus, lines.astype(np.int64))
    return JobFile("philly", jobs.by_arrival(), where, notes)


def _has_passed(job: _Job) -> bool:
    if (status := job.status.strip().lower()) not in ("pass", "killed", "failed"):
        raise ValueError(f"status: {job.status!r:.40} is none of Pass, Killed and Failed")
    return status == "pass"


def _timed(attempts: list[_Attempt]) -> list[_Attempt]:
    """Return the attempts from the first with a start to the last with an end."""
    starts = [at for at, each in enumerate(attempts) if _seconds(each.start_time, "start_time")]
    ends = [at for at, each in enumerate(attempts) if _seconds(each.end_time, "end_time")]
    return attempts[starts[0] : ends[-1] + 1] if starts and ends else []


def _row(job: _Job, attempts: list[_Attempt]) -> tuple[float, float, int] | None:
    """A job runs from its first attempt's start to its last attempt's end."""
    if not attempts:
        return None
    submitted = _seconds(job.submitted_time, "submitted_time")
    start = _seconds(attempts[0].start_time, "start_time")
    end = _seconds(attempts[-1].end_time, "end_time")
    if submitted is None or start is None or end is None or end < start:
        return None
    return submitted, end - start, sum(len(server.gpus) for server in attempts[-1].detail)


def _seconds(text: str | None, key: str) -> float | None:
    if text is None or text.strip() in ("", "None"):
        return None
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(f"{key}: {text!r:.40} is not a time like 2017-10-07 01:12:09") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
