"""The DAG runs that have not ended, read from Airflow's database so that no service need be up."""

from typing import NamedTuple

import psycopg

from cotenant.config.identity import (
    JANITOR_DAG_ID,
    POWER_DAG_ID,
    PROBE_DAG_ID,
    STUDY_DAG_ID,
    SWEEP_DAG_IDS,
    study_run_prefix,
    warehouse_id,
)
from cotenant.stack.state import AIRFLOW_ROLE, StackState

_ACTIVE = """
    SELECT dag_id, run_id, run_after FROM dag_run
    WHERE state IN ('queued', 'running') AND dag_id <> %s ORDER BY id
"""
# By DAG: what such work is called, and what it does when it resumes.
_KINDS = {
    STUDY_DAG_ID: ("study", "keeps its verified points, and measures the rest"),
    POWER_DAG_ID: ("power run", "starts its recording again, unless that had ended"),
    PROBE_DAG_ID: ("probe run", "keeps the probes that succeeded, and runs the rest"),
    **dict.fromkeys(SWEEP_DAG_IDS, ("sweep", "keeps its stored cases, and simulates the rest")),
}
_RUN = ("run", _KINDS[STUDY_DAG_ID][1])


class Work(NamedTuple):
    dag_id: str
    run_id: str
    # As `stop` takes it.
    short_id: str

    def __str__(self) -> str:
        kind = _KINDS.get(self.dag_id, _RUN)[0]
        return f"The {kind} {self.short_id} ({self.dag_id} {self.run_id})"

    @property
    def how_it_resumes(self) -> str:
        return _KINDS.get(self.dag_id, _RUN)[1]


def active_work(state: StackState) -> list[Work]:
    """Return what is queued or running, oldest first. A study stands for its own runs."""
    options = "-c statement_timeout=10s"
    with psycopg.connect(
        state.database_url(AIRFLOW_ROLE), connect_timeout=5, options=options
    ) as db:
        rows = db.execute(_ACTIVE, [JANITOR_DAG_ID]).fetchall()
    of_studies = tuple(
        study_run_prefix(warehouse_id(*row)) for row in rows if row[0] == STUDY_DAG_ID
    )
    return [
        Work(dag_id, run_id, warehouse_id(dag_id, run_id, run_after).hex[:8])
        for dag_id, run_id, run_after in rows
        if not run_id.startswith(of_studies)
    ]
