"""The row of a node job, and its files.

Node jobs for a report, read from the views.
"""

import hashlib
from typing import Any
from uuid import UUID

from sqlalchemy import ColumnElement, Connection, Engine, func, select, update
from sqlalchemy.dialects.postgresql import insert

from cotenant.common.errors import CotenantError
from cotenant.config.job_plans import JOB_KINDS, JobPlan
from cotenant.jobs.interruptions import Ending
from cotenant.jobs.job import FileKind
from cotenant.warehouse.connection import retry_on_disconnect
from cotenant.warehouse.reading import MAX_LISTED, Reader, Row, can_read, rows_of
from cotenant.warehouse.tables import node_job_files, node_jobs, probes

_MAX_FILE_BYTES = 8 * 2**20


class JobRow:
    def __init__(self, engine: Engine, job_id: UUID) -> None:
        self._engine, self._job_id = engine, job_id
        self._this_job = node_jobs.c.job_id == job_id

    def open_attempt(self, plan: JobPlan, dag_id: str, dag_run_id: str) -> int:
        site = plan.site
        fresh = {"status": "running", "settings": plan.settings}
        fresh |= {"site": site.name, "node": site.node, "device_kind": site.device.kind}
        cleared = dict.fromkeys(("failure", "step_failure", "released_at", "ended_at"))
        opening = (
            insert(node_jobs)
            .values(job_id=self._job_id, kind=JOB_KINDS[dag_id], attempt=1, **fresh)
            .values(dag_id=dag_id, dag_run_id=dag_run_id)
            .on_conflict_do_update(
                index_elements=["job_id"],
                set_={"attempt": node_jobs.c.attempt + 1, **fresh, **cleared},
            )
        )
        with self._engine.begin() as connection:
            return int(connection.execute(opening.returning(node_jobs.c.attempt)).scalar_one())

    def latest_attempt(self) -> int | None:
        return self._attempt(self._this_job)

    def live_attempt(self) -> int | None:
        """The one that may use the node."""
        return self._attempt(self._this_job & node_jobs.c.released_at.is_(None))

    def outcome(self) -> tuple[str, str | None] | None:
        query = select(node_jobs.c.status, node_jobs.c.failure).where(self._this_job)
        with self._engine.connect() as connection:
            row = connection.execute(query).first()
        return (row.status, row.failure) if row else None

    def step_failure(self) -> str | None:
        query = select(node_jobs.c.step_failure).where(self._this_job)
        with self._engine.connect() as connection:
            cause: str | None = connection.scalar(query)
        return cause

    def note_failure(self, attempt: int, cause: str) -> None:
        """Keeps the first cause: later ones tend to be its effects."""
        first = func.coalesce(node_jobs.c.step_failure, cause.replace("\0", ""))
        self._change(attempt, node_jobs.c.released_at.is_(None), step_failure=first)

    def release(self, attempt: int) -> None:
        self._change(attempt, node_jobs.c.released_at.is_(None), released_at=func.now())

    def close(
        self, attempt: int | None, why_unfinished: str | None = None, ending: Ending | None = None
    ) -> None:
        """Give the job its status: it has succeeded if no step failed and nothing is unfinished.

        This may be repeated, since a task that needs no node can be cleared alone.
        """
        if (attempt := attempt or self.latest_attempt()) is None:
            return
        ending = ending or Ending()
        listed = (why_unfinished or "").replace("\0", "") or None
        failure = self.step_failure() or listed
        status = "failed" if failure else "succeeded"
        if failure and ending.is_stop:
            status, failure = "stopped", f"{ending.stopped} {self._progress()}."
        elif failure:
            failure = ending.describe_cut_off() or failure
        self._change(
            attempt,
            status=status,
            failure=failure,
            released_at=func.coalesce(node_jobs.c.released_at, func.now()),
            ended_at=func.now(),
        )

    @retry_on_disconnect
    def save_file(self, attempt: int, kind: FileKind, name: str, content: bytes) -> None:
        text = content[-_MAX_FILE_BYTES:].decode(errors="replace").replace("\0", "\ufffd")
        file = {"kind": kind, "content": text, "sha256": hashlib.sha256(text.encode()).hexdigest()}
        with self._engine.begin() as connection:
            connection.execute(
                insert(node_job_files)
                .values(job_id=self._job_id, attempt=attempt, name=name, **file)
                .on_conflict_do_update(
                    constraint=node_job_files.primary_key,
                    set_=file | {"stored_at": func.now()},
                    where=node_job_files.c.sha256 != file["sha256"],
                )
            )

    def _progress(self) -> str:
        """Return the end of a sentence that says what a stopped job had finished."""
        finished = select(probes.c.probe).filter_by(job_id=self._job_id, status="succeeded")
        with self._engine.connect() as connection:
            job = connection.execute(select(node_jobs).where(self._this_job)).one()
            names = ", ".join(connection.scalars(finished.order_by(probes.c.started_at)))
        if job.kind == "power":
            return "before its models had been trained and published; its samples are kept"
        return (
            f"after these probes had succeeded: {names}"
            if names
            else "before any probe had succeeded"
        )

    def _attempt(self, test: ColumnElement[bool]) -> int | None:
        with self._engine.connect() as connection:
            number: int | None = connection.scalar(select(node_jobs.c.attempt).where(test))
        return number

    @retry_on_disconnect
    def _change(self, number: int, *tests: ColumnElement[bool], **values: Any) -> None:
        own = update(node_jobs).where(self._this_job, node_jobs.c.attempt == number, *tests)
        with self._engine.begin() as connection:
            connection.execute(own.values(values))


def require_live(connection: Connection, job_id: UUID, attempt: int) -> None:
    """Also locks the job, so that nothing is stored for an attempt that has been replaced."""
    live = select(node_jobs.c.attempt).filter_by(job_id=job_id, released_at=None)
    if connection.scalar(live.with_for_update(key_share=True)) != attempt:
        raise CotenantError(f"Attempt {attempt} has ended, and takes no more results")


def list_jobs(connection: Reader) -> list[Row]:
    """The latest first."""
    return _find(connection, "true")


def describe_job(connection: Reader, job_id: UUID) -> Row | None:
    return next(iter(_find(connection, "job_id = %s", job_id)), None)


def job_of_dag_run(connection: Reader, dag_id: str, dag_run_id: str) -> UUID | None:
    found = _find(connection, "(dag_id, dag_run_id) = (%s, %s)", dag_id, dag_run_id)
    return next((row["id"] for row in found), None)


def _find(connection: Reader, test: str, *params: object) -> list[Row]:
    if not can_read(connection, "node_jobs"):
        return []
    query = f"""
        SELECT job_id AS id, *, ARRAY[]::text[] AS dag_ids FROM results.node_jobs
        WHERE {test} ORDER BY started_at DESC LIMIT {MAX_LISTED}"""
    return rows_of(connection, query, *params)
