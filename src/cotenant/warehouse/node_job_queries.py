"""Node jobs for a report, read from the views."""

from uuid import UUID

from cotenant.warehouse.reading import MAX_LISTED, Reader, Row, can_read, rows_of


def list_jobs(connection: Reader) -> list[Row]:
    """The latest first."""
    return _find(connection, "true")


def describe_job(connection: Reader, job_id: UUID) -> Row | None:
    return next(iter(_find(connection, "job_id = %s", job_id)), None)


def job_of_dag_run(connection: Reader, dag_id: str, dag_run_id: str) -> UUID | None:
    found = _find(connection, "(dag_id, dag_run_id) = (%s, %s)", dag_id, dag_run_id)
    return next((row["id"] for row in found), None)


def job_files(connection: Reader, job: Row, kind: str) -> list[Row]:
    """Those of its latest attempt."""
    query = """
        SELECT name, sha256, content FROM results.node_job_files
        WHERE (job_id, attempt, kind) = (%s, %s, %s) ORDER BY name"""
    return rows_of(connection, query, job["job_id"], job["attempt"], kind)


def _find(connection: Reader, test: str, *params: object) -> list[Row]:
    if not can_read(connection, "node_jobs"):
        return []
    query = f"""
        SELECT job_id AS id, *, ARRAY[]::text[] AS dag_ids FROM results.node_jobs
        WHERE {test} ORDER BY started_at DESC LIMIT {MAX_LISTED}"""
    return rows_of(connection, query, *params)
