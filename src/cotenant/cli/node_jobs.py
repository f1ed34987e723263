"""`run`, for the DAGs that hold a node but measure no mode."""

from collections.abc import Mapping
from typing import Any

from cotenant.errors import CotenantError
from cotenant.report.formats import Format, print_rows
from cotenant.report.node_jobs import job_report
from cotenant.spec.identity import POWER_DAG_ID
from cotenant.spec.node_jobs import JobPlan
from cotenant.spec.power_plan import EarlierRun, plan_power
from cotenant.stack.connections import catalogue_with_connections
from cotenant.stack.dag_runs import follow, start
from cotenant.stack.preview import Preview
from cotenant.stack.progress import say
from cotenant.stack.services import analyst_url
from cotenant.stack.state import ANALYST_ROLE, own_command
from cotenant.warehouse.node_job_queries import describe_job
from cotenant.warehouse.power_recording_queries import earlier_power_run
from cotenant.warehouse.reading import connect


def run_job(dag_id: str, given: dict[str, Any], wait: bool, dry_run: bool, form: Format) -> None:
    plan = _plan(dag_id, given)
    for note in plan.notes():
        say(note)
    if dry_run:
        rows = plan.preview()
        print_rows(list(rows[0]) if rows else [], [list(row.values()) for row in rows], form)
        return
    started = start(Preview(dag_id, plan.settings, []))
    if not wait:
        print_rows(["dag_id", "dag_run_id", "url"], [[dag_id, started.run_id, started.page]], form)
        return
    failed_tasks = follow(started)
    with connect(started.state.database_url(ANALYST_ROLE)) as connection:
        if job := describe_job(connection, started.warehouse_id):
            job_report(connection, job).print(form)
            command = f"{own_command()} report {started.warehouse_id.hex[:8]}"
            say(f"\nThe report: {command}, or the run's Report tab in Airflow")
    if failed_tasks is not None:
        causes = [job["failure"]] if job and job["failure"] else []
        raise CotenantError("\n".join([started.failure(failed_tasks), *causes]))


def _plan(dag_id: str, given: Mapping[str, Any]) -> JobPlan:
    if dag_id == POWER_DAG_ID:
        return plan_power(catalogue_with_connections(), given, _earlier_power_run)
    from cotenant.spec.probe_plan import plan_probes

    return plan_probes(catalogue_with_connections(), given)


def _earlier_power_run(text: str) -> EarlierRun:
    with connect(analyst_url()) as connection:
        return earlier_power_run(connection, text)
