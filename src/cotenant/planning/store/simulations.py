"""Stores a simulation: whole, or case by case as workers finish them.

Simulations for a report, read from the views.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from uuid import NAMESPACE_URL, UUID, uuid5

from sqlalchemy import Connection, Engine, func, select, update
from sqlalchemy.dialects.postgresql import insert

from cotenant.common.tables.table import InputFile
from cotenant.config.identity import BURST_DAG_ID, PLACEMENT_DAG_ID, STUDY_DAG_ID
from cotenant.planning.behaviour import Behaviour
from cotenant.planning.simulations import Record, case_records, input_records, simulation_record
from cotenant.planning.sweep import Simulation
from cotenant.warehouse.connection import retry_on_disconnect
from cotenant.warehouse.reading import MAX_LISTED, Reader, Row, can_read, rows_of
from cotenant.warehouse.tables import simulation_cases, simulation_inputs, simulations


def save_simulation(engine: Engine, simulation: Simulation) -> UUID:
    """All or nothing. Its id follows from its content, so saving it again changes nothing."""
    own, inputs = simulation_record(simulation), input_records(simulation)
    cases = case_records(simulation)
    simulation_id = uuid5(NAMESPACE_URL, f"cotenant:{json.dumps([own, inputs, cases])}")
    row = SimulationRow(engine, simulation_id)
    ended = {"status": "succeeded", "planned_cases": len(cases), "ended_at": func.now()}
    with engine.begin() as connection:
        if row.insert(connection, own | ended, inputs):
            row.insert_cases(connection, cases)
    return simulation_id


class SimulationRow:
    def __init__(self, engine: Engine, simulation_id: UUID) -> None:
        self._engine, self._key = engine, {"simulation_id": simulation_id}

    def open(self, planned: Simulation, cases: int, dag_id: str, dag_run_id: str) -> None:
        """With its input files, since workers share no disk."""
        own = simulation_record(planned) | {"status": "running", "planned_cases": cases}
        files = (file for each in planned.inputs.values() for file in each)
        inputs = [
            record | {"content": file.content}
            for record, file in zip(input_records(planned), files, strict=True)
        ]
        with self._engine.begin() as connection:
            self.insert(connection, own | {"dag_id": dag_id, "dag_run_id": dag_run_id}, inputs)

    def reopen(self) -> int | None:
        """Returns how many cases it plans, or None if it was never opened."""
        running = {"status": "running", "failure": None, "ended_at": None}
        change = update(simulations).filter_by(**self._key).values(running)
        with self._engine.begin() as connection:
            cases: int | None = connection.scalar(change.returning(simulations.c.planned_cases))
        return cases

    def as_planned(self) -> Simulation:
        """What its cases need. The files are there only while a case is missing."""
        files = select(simulation_inputs).filter_by(**self._key).order_by("position")
        inputs = defaultdict(list)
        with self._engine.connect() as connection:
            own = connection.execute(select(simulations).filter_by(**self._key)).one()
            for file in connection.execute(files):
                inputs[file.param].append(InputFile(file.name, file.content))
        behaviours = [Behaviour.model_validate(each) for each in own.behaviours]
        return Simulation(own.kind, own.settings, dict(inputs), behaviours, [])

    def stored_cases(self) -> set[int]:
        query = select(simulation_cases.c.case_number).filter_by(**self._key)
        with self._engine.connect() as connection:
            return set(connection.scalars(query))

    @retry_on_disconnect
    def add_cases(self, cases: Sequence[Record]) -> None:
        with self._engine.begin() as connection:
            self.insert_cases(connection, cases)

    def close(self, stopped: str | None = None) -> str | None:
        """Set its status from its cases, and return why it is incomplete, if it is.

        `stopped` says how a person has stopped it.
        """
        count = select(func.count()).select_from(simulation_cases).filter_by(**self._key)
        query = select(simulations.c.planned_cases, count.scalar_subquery()).filter_by(**self._key)
        with self._engine.begin() as connection:
            planned, stored = connection.execute(query).one()
            failure = f"only {stored} of {planned} cases were stored" if stored < planned else None
            if failure and stopped:
                failure = f"{stopped} when {stored} of {planned} cases had been stored."
            connection.execute(
                update(simulations)
                .filter_by(**self._key)
                .values(status="succeeded" if not failure else "stopped" if stopped else "failed")
                .values(failure=failure, ended_at=func.now())
            )
            if not failure:
                inputs = update(simulation_inputs).filter_by(**self._key)
                connection.execute(inputs.values(content=None))
        return failure

    def insert(self, connection: Connection, own: dict[str, Any], inputs: Sequence[Record]) -> bool:
        """Returns whether it is new."""
        values = own | self._key | {"run_ids": list(map(UUID, own["run_ids"]))}
        added = insert(simulations).values(values).on_conflict_do_nothing()
        if connection.scalar(added.returning(simulations.c.simulation_id)) is None:
            return False
        for each in inputs:
            connection.execute(insert(simulation_inputs).values(each | self._key))
        return True

    def insert_cases(self, connection: Connection, cases: Sequence[Record]) -> None:
        if rows := [each | self._key for each in cases]:
            connection.execute(insert(simulation_cases).on_conflict_do_nothing(), rows)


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
