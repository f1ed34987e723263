"""Which of a file's jobs are simulated, and a note on those that are not."""

from collections.abc import Mapping

from cotenant.errors import InputError

NEVER_RAN = "never ran"
NOT_COMPLETED = "did not complete (job_states is completed)"
# A job that reached its time limit has done all the work that it was allowed.
_COMPLETED = ("COMPLETED", "TIMEOUT", "PASS")


def has_completed(state: str) -> bool:
    return state.strip().upper() in _COMPLETED


def notes_on_jobs(
    source: str, kept: int, left_out: Mapping[str, int], running: int = 0
) -> list[str]:
    """Return notes on the jobs left out, by cause, and on those still running.

    Raises InputError if no job is kept.
    """
    causes = "; ".join(f"{count} that {why}" for why, count in left_out.items() if count)
    if not kept:
        why = f"all its jobs are left out: {causes}" if causes else "it has no jobs"
        raise InputError(f"{source}: {why}")
    total = kept + sum(left_out.values())
    notes = [f"{source}: {kept} of its {total} jobs are simulated. Left out: {causes}."]
    unfinished = f"{source}: {running} of the jobs had not ended, and count with their time so far."
    return notes * bool(causes) + [unfinished] * bool(running)
