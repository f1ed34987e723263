"""Commands that start runs and ask for their results.

Lists what `run` would start.

`run`, for the DAGs that hold a node but measure no mode.

`run`, for the DAGs that simulate.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any
from uuid import UUID

import typer

from cotenant.cli.options import ConfOption, FormatOption, SetOption, read_params, warn
from cotenant.cli.stack import say_where_things_are
from cotenant.common.errors import CotenantError, InputError
from cotenant.common.paths import own_command
from cotenant.config.identity import POWER_DAG_ID
from cotenant.config.job_plans import JobPlan
from cotenant.jobs.store import describe_job
from cotenant.orchestration.reports import job_report
from cotenant.planning.behaviour import notes
from cotenant.planning.report.report import SimulationReport
from cotenant.planning.report.terminal import print_simulation
from cotenant.planning.store.simulations import describe_simulation
from cotenant.power.plan import EarlierRun, plan_power
from cotenant.power.store.recordings import earlier_power_run
from cotenant.reporting.formats import Format, print_rows
from cotenant.stack.connections import catalogue_with_connections
from cotenant.stack.dag_runs import StartedRun, follow, start
from cotenant.stack.preview import Preview, preview_sweep
from cotenant.stack.progress import say
from cotenant.stack.services import analyst_url
from cotenant.stack.state import ANALYST_ROLE
from cotenant.study.plan.estimate import in_words
from cotenant.warehouse.reading import connect

# One load level, since a shorter point would hold too few requests on a slow machine.
_DEMO = {"concurrency": [2], "faults": ["compute_hog"], "victims": ["server"], "fault_trials": 1}


def demo(
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Share CPU cores, even if this machine has a GPU.")
    ] = False,
    assignments: SetOption = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Start everything, compare ways to share this machine's GPU or cores, and print the result."""
    from cotenant.common.validation import match_keys
    from cotenant.config.identity import STUDY_DAG_ID
    from cotenant.config.params import RunParams, StudyParams
    from cotenant.stack import lifecycle
    from cotenant.stack.gpus.demo import gpu_demo_params
    from cotenant.stack.progress import say

    valid = [*RunParams.model_fields, *StudyParams.model_fields]
    given = match_keys("param", read_params(None, assignments), valid)
    if "site" in given:
        raise InputError("site: the demo runs on this machine; for another, use: run compare_modes")
    lifecycle.up(local=True, find_gpus=not cpu)
    if cpu:
        say("The demo runs on the CPU, as --cpu asks.")
    params = (None if cpu else gpu_demo_params(given)) or _cpu_demo()
    try:
        _trigger(STUDY_DAG_ID, params | given, wait=True, form=form)
    finally:
        with suppress(CotenantError):  # Airflow may be down, and the first error says so.
            say_where_things_are()


def _cpu_demo() -> dict[str, Any]:
    from cotenant.benchmark.plan.build import site_gap
    from cotenant.config.catalogue import Catalogue
    from cotenant.config.site import EMBEDDED_SITE, Site
    from cotenant.config.templates import Mode
    from cotenant.stack.progress import say

    catalogue = Catalogue()
    site = catalogue.get(Site, EMBEDDED_SITE)
    for mode in catalogue.readable(Mode):
        if mode.device_kind == site.device.kind and (gap := site_gap(site, mode)):
            say(f"Leaving out {mode.name}: {gap}")
    return _DEMO


def run(
    dag: Annotated[
        str,
        typer.Argument(
            metavar="DAG",
            help="compare_modes, bench_<mode>, power_model, node_probe, placement_sweep, "
            "burst_sweep or janitor.",
        ),
    ],
    conf: ConfOption = None,
    assignments: SetOption = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow the run and print its result.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="List the runs with their device time, or count the cases of a sweep; start none.",
        ),
    ] = False,
    form: FormatOption = Format.TABLE,
) -> None:
    """Trigger a DAG through Airflow's REST API."""
    from cotenant.common.validation import canonical
    from cotenant.config.identity import SWEEP_DAG_IDS
    from cotenant.config.job_plans import JOB_KINDS

    given = read_params(conf, assignments)
    if wait and dry_run:
        warn("--wait has no effect with --dry-run")
    if canonical(dag) in SWEEP_DAG_IDS:
        run_sweep(canonical(dag), given, wait, dry_run, form)
    elif canonical(dag) in JOB_KINDS:
        run_job(canonical(dag), given, wait, dry_run, form)
    elif dry_run:
        from cotenant.stack.preview import preview

        print_preview(preview(dag, given), form)
    else:
        _trigger(dag, given, wait, form)


def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One query on the schema results.")],
    form: FormatOption = Format.TABLE,
) -> None:
    """Ask the warehouse, read-only."""
    from cotenant.stack.services import analyst_url
    from cotenant.warehouse.reading import ask

    print_rows(*ask(analyst_url(), query), form)


def _trigger(dag: str, given: dict[str, Any], wait: bool, form: Format) -> None:
    from cotenant.stack.dag_runs import follow, start
    from cotenant.stack.gpus.engines import obtain_for
    from cotenant.stack.preview import preview
    from cotenant.stack.state import ANALYST_ROLE

    planned = preview(dag, given)
    for plan in planned.plans:
        obtain_for(plan)  # The run would install it too, but here the user sees the progress.
    say_estimate(planned)
    started = start(planned)
    if not wait:
        print_rows(
            ["dag_id", "dag_run_id", "url"], [[started.dag_id, started.run_id, started.page]], form
        )
        return
    failed_tasks = follow(started)
    causes = _print_result(started.state.database_url(ANALYST_ROLE), started.warehouse_id, form)
    if failed_tasks is not None:
        raise CotenantError("\n".join([started.failure(failed_tasks), *causes]))


def _print_result(url: str, subject_id: UUID, form: Format) -> list[str]:
    """Returns why it failed."""
    from cotenant.common.paths import own_command
    from cotenant.stack.progress import say
    from cotenant.study.report.report import Report, describe_subject
    from cotenant.study.report.terminal import print_result
    from cotenant.warehouse.reading import connect

    with connect(url) as connection:
        if describe_subject(connection, subject_id) is None:
            return []
        report = Report.of(connection, subject_id, {})
        print_result(report, form)
        say(f"\nThe report: {own_command()} report {subject_id.hex[:8]}, or Studies in Airflow")
        causes = [f"{run['arm']}: {run['failure']}" for run in report.runs if run["failure"]]
    own = report.subject["failure"] if report.subject["kind"] == "study" else None
    return [own, *causes] if own else causes


_PLACE = ("round", "arm", "mode", "tenants")
_SECONDS = ("start_up_s", "load_s", "faults_s", "device_s")


def say_estimate(preview: Preview) -> None:
    for trace in {
        p.trace.name: p.trace for p in preview.plans if p.trace and p.trace.left_out
    }.values():
        total = trace.left_out + sum(trace.requests_by_tenant)
        say(
            f"trace_max_tokens leaves out {trace.left_out} of the {total} requests of {trace.name}."
        )
    if preview.turns:
        say(in_words([turn.estimate for turn in preview.turns]))


def print_preview(preview: Preview, form: Format) -> None:
    rows = [
        [
            position,
            *(getattr(turn, name) for name in _PLACE),
            turn.estimate.runs,
            *(round(getattr(turn.estimate, name)) for name in _SECONDS),
            "earlier runs" if turn.estimate.from_earlier_runs else "defaults",
        ]
        for position, turn in enumerate(preview.turns, start=1)
    ]
    print_rows(["position", *_PLACE, "runs", *_SECONDS, "start_up_from"], rows, form)
    for arm, reason in preview.skipped.items():
        say(f"Leaving out {arm}: {reason}")
    say_estimate(preview)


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
    from cotenant.probes.plan import plan_probes

    return plan_probes(catalogue_with_connections(), given)


def _earlier_power_run(text: str) -> EarlierRun:
    with connect(analyst_url()) as connection:
        return earlier_power_run(connection, text)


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
