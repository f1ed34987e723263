"""The command that stops a study or a run."""

from typing import Annotated

import typer

from cotenant.cli.options import FormatOption
from cotenant.common.errors import InputError
from cotenant.common.text import printable
from cotenant.reporting.formats import Format, print_rows


def stop(
    subject: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]",
            help="Its id or the first digits of that, its DAG run's id, or its address in Airflow. "
            "By default, the latest that is queued or running.",
        ),
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Stop a study, a run, a power run, probes or a sweep, and wait for its teardown."""
    from cotenant.common.paths import own_command
    from cotenant.stack import stopping
    from cotenant.stack.airflow.api import AirflowApi
    from cotenant.stack.dag_runs import require_airflow
    from cotenant.stack.progress import say

    state = require_airflow()
    api = AirflowApi(state)
    active = stopping.active_runs(state, api)
    alone = stopping.standing_alone(active)
    run = next(reversed(alone), None) if subject is None else stopping.named(active, subject)
    if run:
        say(f"Stopping {run}")
        found = [stopping.stop(run)]
    elif subject is None:
        say("Nothing is queued or running.")
        found = []
    elif found := stopping.outcomes(state, subject):
        say("Its DAG run has already ended, so there is nothing to stop.")
    else:
        others = f"; these are: {', '.join(map(str, alone))}" if alone else ""
        raise InputError(
            f"nothing with the id {subject.strip()!r:.80} is queued or running{others}"
        )
    if form is not Format.TABLE:
        print_rows(stopping.Outcome._fields, found, form)
    else:
        for each in found:
            print(printable(f"{each.id.hex[:8]}: {each.status}. {each.failure or ''}".rstrip()))
    if run and found[0].status == "stopped":
        if found[0].failure != stopping.NOTHING_STORED:
            say(f"Its results: {own_command()} report {run.short_id}")
        say(f"To resume it, clear its DAG run at {run.page}")
    for other in stopping.standing_alone(stopping.active_runs(state, api)):
        say(f"Still running: {other}. To stop it too: {own_command()} stop {other.short_id}")
