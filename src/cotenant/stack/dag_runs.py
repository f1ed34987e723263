"""Starts a DAG run on the embedded Airflow, and follows it to its end."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

import psycopg

from cotenant.errors import CotenantError
from cotenant.spec.identity import (
    STUDY_DAG_ID,
    SWEEP_DAG_IDS,
    is_benchmark,
    mode_of,
    study_run_prefix,
    warehouse_id,
)
from cotenant.spec.study import dag_ids
from cotenant.stack.airflow_api import AirflowApi, AirflowDownError
from cotenant.stack.connections import catalogue_with_connections
from cotenant.stack.preview import Preview
from cotenant.stack.progress import say
from cotenant.stack.services import AIRFLOW_SERVICES, require_same_templates, state_if_running
from cotenant.stack.state import ANALYST_ROLE, StackState
from cotenant.warehouse.reading import connect
from cotenant.warehouse.simulation_queries import describe_simulation

# Each look costs the API server CPU time, on cores that may be under measurement.
_POLL_S = 3
_OUTAGE_S = 120


@dataclass(frozen=True)
class StartedRun:
    state: StackState
    api: AirflowApi
    dag_id: str
    run_id: str
    warehouse_id: UUID

    @property
    def page(self) -> str:
        return self.api.run_page(self.dag_id, self.run_id)

    def failure(self, failed_tasks: list[str]) -> str:
        return f"{self.dag_id} failed in {', '.join(failed_tasks) or 'no task'}; see {self.page}"


def start(preview: Preview) -> StartedRun:
    catalogue, dag_id = catalogue_with_connections(), preview.dag_id
    state = _require_airflow()
    require_same_templates(state)
    api = AirflowApi(state)
    expected = dag_ids(catalogue)
    triggered = filter(is_benchmark, expected) if dag_id == STUDY_DAG_ID else [dag_id]
    if not api.dags().keys() >= set(triggered):
        api.refresh_dags(expected)
    if api.dags()[dag_id]["is_paused"]:
        raise CotenantError(f"{dag_id} is paused; unpause it at {api.url}/dags/{dag_id}")
    created = api.trigger(dag_id, preview.conf)
    run_id, run_after = created["dag_run_id"], datetime.fromisoformat(created["run_after"])
    return StartedRun(state, api, dag_id, run_id, warehouse_id(dag_id, run_id, run_after))


def follow(run: StartedRun) -> list[str] | None:
    """Reports progress until the run ends. Returns None on success, else the failed tasks."""
    say(f"Following {run.page}")
    started, shown = time.monotonic(), set[str]()
    while True:
        state, activities = _look(run)
        if state in ("success", "failed"):
            break
        for activity in activities:
            if activity not in shown:
                shown.add(activity)
                minutes, seconds = divmod(round(time.monotonic() - started), 60)
                say(f"{minutes:3}:{seconds:02}  {activity}")
        time.sleep(_POLL_S)
    say("")
    if state == "success":
        return None
    return sorted(
        {task["task_id"] for task in run.api.task_instances(run.dag_id, run.run_id, "failed")}
    )


def _look(run: StartedRun) -> tuple[str, list[str]]:
    """Outlasts a service that is being started again, but not a stack that has been stopped."""
    deadline = time.monotonic() + _OUTAGE_S
    while True:
        _require_airflow()
        activities = _cases_done if run.dag_id in SWEEP_DAG_IDS else _activities
        try:
            return run.api.run_state(run.dag_id, run.run_id), list(activities(run))
        except AirflowDownError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_S)


def _activities(run: StartedRun) -> Iterator[str]:
    """The tasks at work in this run, or in the runs that this study has started."""
    prefix = study_run_prefix(run.warehouse_id)
    for task in run.api.task_instances("~", "~", "running", "up_for_reschedule"):
        what = task["task_id"] if task["state"] == "running" else "waiting for the node"
        if (task["dag_id"], task["dag_run_id"]) == (run.dag_id, run.run_id):
            if run.dag_id != STUDY_DAG_ID:
                yield what
        elif task["dag_run_id"].startswith(prefix):
            arm, _, round_name = task["dag_run_id"].removeprefix(prefix).rpartition("_")
            yield f"{arm or mode_of(task['dag_id'])}, {round_name}: {what}"


def _cases_done(run: StartedRun) -> Iterator[str]:
    url = run.state.database_url(ANALYST_ROLE)
    with suppress(CotenantError, psycopg.OperationalError), connect(url) as connection:
        if row := describe_simulation(connection, run.warehouse_id):
            yield f"{row['stored_cases']} of {row['planned_cases']} cases"


def _require_airflow() -> StackState:
    for name in AIRFLOW_SERVICES:
        state = state_if_running(name, f"Airflow's {name}")
    return state
