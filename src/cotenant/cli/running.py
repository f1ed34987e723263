"""Commands that start runs and ask for their results."""

from contextlib import suppress
from typing import Annotated, Any
from uuid import UUID

import typer

from cotenant.cli.options import ConfOption, FormatOption, SetOption, read_params, warn
from cotenant.cli.stack import say_where_things_are
from cotenant.errors import CotenantError, InputError
from cotenant.report.formats import Format, print_rows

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
    from cotenant.spec.identity import STUDY_DAG_ID
    from cotenant.spec.params import RunParams
    from cotenant.spec.study_params import StudyParams
    from cotenant.spec.validation import match_keys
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
    from cotenant.spec.catalogue import Catalogue
    from cotenant.spec.plan import site_gap
    from cotenant.spec.site import EMBEDDED_SITE, Site
    from cotenant.spec.templates import Mode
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
    from cotenant.spec.identity import SWEEP_DAG_IDS
    from cotenant.spec.node_jobs import JOB_KINDS
    from cotenant.spec.validation import canonical

    given = read_params(conf, assignments)
    if wait and dry_run:
        warn("--wait has no effect with --dry-run")
    if canonical(dag) in SWEEP_DAG_IDS:
        from cotenant.cli.sweeps import run_sweep

        run_sweep(canonical(dag), given, wait, dry_run, form)
    elif canonical(dag) in JOB_KINDS:
        from cotenant.cli.node_jobs import run_job

        run_job(canonical(dag), given, wait, dry_run, form)
    elif dry_run:
        from cotenant.cli.dry_run import print_preview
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
    from cotenant.cli.dry_run import say_estimate
    from cotenant.stack.dag_runs import follow, start
    from cotenant.stack.gpus.first_use import obtain_for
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
    from cotenant.report.report import Report
    from cotenant.report.terminal import print_result
    from cotenant.stack.progress import say
    from cotenant.stack.state import own_command
    from cotenant.warehouse.reading import connect
    from cotenant.warehouse.report_queries import describe_subject

    with connect(url) as connection:
        if describe_subject(connection, subject_id) is None:
            return []
        report = Report.of(connection, subject_id, {})
        print_result(report, form)
        say(f"\nThe report: {own_command()} report {subject_id.hex[:8]}, or Studies in Airflow")
        causes = [f"{run['arm']}: {run['failure']}" for run in report.runs if run["failure"]]
    own = report.subject["failure"] if report.subject["kind"] == "study" else None
    return [own, *causes] if own else causes
