"""`run`, for the DAGs that simulate."""

from typing import Any

from cotenant.errors import CotenantError
from cotenant.planning.behaviour_notes import notes
from cotenant.report.formats import Format, print_rows
from cotenant.report.simulated.report import SimulationReport
from cotenant.report.simulated.terminal import print_simulation
from cotenant.stack.dag_runs import StartedRun, follow, start
from cotenant.stack.preview import Preview
from cotenant.stack.progress import say
from cotenant.stack.state import ANALYST_ROLE, own_command
from cotenant.stack.sweep_preview import preview_sweep
from cotenant.warehouse.reading import connect
from cotenant.warehouse.simulation_queries import describe_simulation


def run_sweep(dag_id: str, given: dict[str, Any], wait: bool, dry_run: bool, form: Format) -> None:
    preview = preview_sweep(dag_id, given)
    planned = preview.planned
    for note in (*(note for each in planned.behaviours for note in notes(each)), *planned.notes):
        say(note)
    if dry_run:
        print_rows(["dag_id", "cases", "batches"], [[dag_id, preview.cases, preview.batches]], form)
        return
    say(f"Cases: {preview.cases}. Batches: {preview.batches}.")
    started = start(Preview(dag_id, preview.hand_over(), []))
    if not wait:
        print_rows(["dag_id", "dag_run_id", "url"], [[dag_id, started.run_id, started.page]], form)
        return
    failed_tasks = follow(started)
    _print_simulation(started, form)
    if failed_tasks is not None:
        raise CotenantError(started.failure(failed_tasks))


def _print_simulation(started: StartedRun, form: Format) -> None:
    with connect(started.state.database_url(ANALYST_ROLE)) as connection:
        if describe_simulation(connection, started.warehouse_id):
            print_simulation(SimulationReport.of(connection, started.warehouse_id), form)
            command = f"{own_command()} report {started.warehouse_id.hex[:8]}"
            say(f"\nThe report: {command}, or the run's Report tab in Airflow")
