"""Finds the DAG run that a user wants to stop, stops it, and reads what it had finished."""

import re
import time
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple
from urllib.parse import unquote
from uuid import UUID

from cotenant.common.errors import CotenantError, InputError
from cotenant.config.identity import (
    JANITOR_DAG_ID,
    STUDY_DAG_ID,
    is_stoppable,
    study_run_prefix,
    warehouse_id,
)
from cotenant.stack.airflow.api import AirflowApi
from cotenant.stack.dag_runs import StartedRun, follow
from cotenant.stack.state import ANALYST_ROLE, StackState
from cotenant.warehouse.reading import connect

NOTHING_STORED = "It was stopped before it had begun, so it has stored nothing."
_JANITOR_LIMIT_S = 120
_ID_DIGITS = re.compile("[0-9a-f]{4,32}")
_OUTCOMES = """
    SELECT * FROM (
        SELECT study_id AS id, 'compare_modes' AS dag_id, dag_run_id, status, failure
        FROM results.studies
        UNION ALL SELECT run_id, dag_id, dag_run_id, status, failure FROM results.runs
        UNION ALL SELECT job_id, dag_id, dag_run_id, status, failure FROM results.node_jobs
        UNION ALL SELECT simulation_id, dag_id, dag_run_id, status, failure FROM results.simulations
    ) every
    WHERE dag_run_id = %(text)s OR starts_with(replace(id::text, '-', ''), %(digits)s)
"""


class Outcome(NamedTuple):
    id: UUID
    dag_id: str
    dag_run_id: str
    status: str
    failure: str | None


def active_runs(state: StackState, api: AirflowApi) -> list[StartedRun]:
    """Return our DAG runs that are queued or running, oldest first."""
    found = []
    for run in api.active_dag_runs():
        dag_id, run_id = run["dag_id"], run["dag_run_id"]
        if is_stoppable(dag_id):
            own_id = warehouse_id(dag_id, run_id, datetime.fromisoformat(run["run_after"]))
            found.append(StartedRun(state, api, dag_id, run_id, own_id))
    return found


def standing_alone(runs: Sequence[StartedRun]) -> list[StartedRun]:
    """Leave out the runs that one of these studies has started."""
    studies = (run.warehouse_id for run in runs if run.dag_id == STUDY_DAG_ID)
    prefixes = tuple(map(study_run_prefix, studies))
    return [run for run in runs if not run.run_id.startswith(prefixes)]


def named(runs: Sequence[StartedRun], text: str) -> StartedRun | None:
    """Return the run with this DAG run id, this address, or this id or its first digits."""
    dag_id, wanted, digits = _read_id(text)
    found = [run for run in runs if run.run_id == wanted and dag_id in (None, run.dag_id)] or [
        run for run in runs if digits and run.warehouse_id.hex.startswith(digits)
    ]
    if len(found) > 1:
        listed = ", ".join(f"{run.warehouse_id} ({run.dag_id})" for run in found)
        raise InputError(f"{wanted!r:.80} may mean any of {len(found)}; give its id: {listed}")
    return next(iter(found), None)


def outcomes(state: StackState, text: str) -> list[Outcome]:
    """Return the warehouse's rows that `text` names, in any of the ways that `named` takes."""
    dag_id, wanted, digits = _read_id(text)
    with connect(state.database_url(ANALYST_ROLE)) as connection:
        rows = connection.execute(_OUTCOMES, {"text": wanted, "digits": digits}).fetchall()
    return [Outcome(*row) for row in rows if dag_id in (None, row[1])]


def _read_id(text: str) -> tuple[str | None, str, str | None]:
    """Return an address's DAG, the id itself, and its digits if it may be part of a UUID."""
    dag_id, wanted = None, text.strip()
    if "://" in wanted:
        path = re.split("[?#]", wanted)[0].rstrip("/")
        page = re.search("/dags/([^/]+)/runs/([^/]+)", path)
        dag_id, wanted = page.groups() if page else (None, path.rpartition("/")[2])
    wanted = unquote(wanted)
    digits = wanted.lower().replace("-", "")
    return dag_id, wanted, digits if _ID_DIGITS.fullmatch(digits) else None


def stop(run: StartedRun) -> Outcome:
    """Mark the DAG run as failed, as a person does in Airflow's UI, and wait for its teardown."""
    run.api.mark_failed(run.dag_id, run.run_id)
    if run.api.get(f"/dags/{run.dag_id}")["is_paused"]:
        raise CotenantError(
            f"{run.dag_id} is paused, so this run's teardown waits. It is marked as stopped; "
            f"unpause the DAG at {run.api.url}/dags/{run.dag_id}"
        )
    follow(run, is_stopping=True)
    if any(each.status == "running" for each in outcomes(run.state, run.warehouse_id.hex)):
        _run_janitor(run)
    [outcome] = outcomes(run.state, run.warehouse_id.hex) or [
        Outcome(run.warehouse_id, run.dag_id, run.run_id, "stopped", NOTHING_STORED)
    ]
    # Airflow calls a DAG run a success if all of its tasks were skipped.
    if outcome.status != "succeeded" and run.api.run_state(run.dag_id, run.run_id) == "success":
        run.api.mark_failed(run.dag_id, run.run_id)
    return outcome


def _run_janitor(run: StartedRun) -> None:
    """Have the row closed of a run that was stopped before a task that would close it."""
    janitor_id = run.api.trigger(JANITOR_DAG_ID, {})["dag_run_id"]
    deadline = time.monotonic() + _JANITOR_LIMIT_S
    while run.api.run_state(JANITOR_DAG_ID, janitor_id) not in ("success", "failed"):
        if time.monotonic() > deadline:
            return
        time.sleep(1)
