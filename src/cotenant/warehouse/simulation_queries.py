"""Simulations for a report, read from the views."""

from collections.abc import Sequence
from uuid import UUID

from cotenant.spec.identity import BURST_DAG_ID, PLACEMENT_DAG_ID, STUDY_DAG_ID
from cotenant.warehouse.reading import MAX_LISTED, Reader, Row, can_read, rows_of


def list_simulations(connection: Reader) -> list[Row]:
    """The latest first."""
    return _find(connection, "true")


def describe_simulation(connection: Reader, simulation_id: UUID) -> Row | None:
    return next(iter(_find(connection, "simulation_id = %s", simulation_id)), None)


def simulation_of_dag_run(connection: Reader, dag_id: str, dag_run_id: str) -> UUID | None:
    found = _find(connection, "(s.dag_id, s.dag_run_id) = (%s, %s)", dag_id, dag_run_id)
    return next((row["id"] for row in found), None)


def simulations_resting_on(connection: Reader, run_ids: Sequence[UUID]) -> list[Row]:
    return _find(connection, "run_ids && %s::uuid[]", list(run_ids))


def detail_row(connection: Reader, simulation_id: UUID) -> Row:
    query = "SELECT * FROM results.simulations WHERE simulation_id = %s"
    return rows_of(connection, query, simulation_id)[0]


def stranded_answer(connection: Reader, simulation_id: UUID) -> Row | None:
    query = "SELECT answer FROM results.stranded_clusters WHERE simulation_id = %s"
    return next((row["answer"] for row in rows_of(connection, query, simulation_id)), None)


def input_rows(connection: Reader, simulation_id: UUID) -> list[Row]:
    query = """
        SELECT position, param, name, sha256, size_bytes FROM results.simulation_inputs
        WHERE simulation_id = %s ORDER BY position"""
    return rows_of(connection, query, simulation_id)


def case_rows(connection: Reader, simulation_id: UUID) -> list[Row]:
    query = """
        SELECT case_number, device_kind, settings, figures, curve FROM results.simulation_cases
        WHERE simulation_id = %s ORDER BY case_number"""
    return rows_of(connection, query, simulation_id)


def _find(connection: Reader, test: str, *params: object) -> list[Row]:
    if not can_read(connection, "simulations"):
        return []
    query = f"{_SIMULATIONS} WHERE {test} ORDER BY started_at DESC LIMIT {MAX_LISTED}"
    return rows_of(connection, query, *params)


# `dag_id` and `dag_ids` are those that a reader needs the rights of. What a command has saved
# counts as a run of its kind's DAG.
_SIMULATIONS = f"""
    SELECT simulation_id AS id, kind, origin, device_kind, status, failure, modes, planned_cases,
           stored_cases, started_at, dag_run_id,
           CASE kind WHEN 'place' THEN '{PLACEMENT_DAG_ID}' WHEN 'burst' THEN '{BURST_DAG_ID}'
               ELSE '{STUDY_DAG_ID}' END AS dag_id,
           ARRAY(SELECT DISTINCT coalesce(r.dag_id, '{STUDY_DAG_ID}') FROM results.runs r
                 WHERE r.run_id = ANY (s.run_ids)) AS dag_ids
    FROM results.simulations s
"""
