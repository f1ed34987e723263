"""Commands that bring results in and hand them out."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cotenant.cli.options import FormatOption, read_params
from cotenant.errors import InputError
from cotenant.report.formats import Format, print_rows, printable

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from cotenant.exchange.imported_study import Imported

_Text = str | None


def import_(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="CSV tables and AIPerf folders; or a bundle; or a published study, as hami-a100.",
        ),
    ],
    study: Annotated[
        _Text, typer.Option(metavar="NAME", help="The study to make or add to.")
    ] = None,
    credit: Annotated[_Text, typer.Option(help="Whose figures these are.")] = None,
    baseline: Annotated[
        list[str] | None, typer.Option(metavar="ARM", help="An arm to compare with. Repeatable.")
    ] = None,
    arm: Annotated[_Text, typer.Option(help="The arm of whatever names none.")] = None,
    mode: Annotated[_Text, typer.Option(help="The mode of whatever names none.")] = None,
    device_kind: Annotated[_Text, typer.Option(metavar="gpu|cpu", help="What it ran on.")] = None,
    phase: Annotated[_Text, typer.Option(help="Take only this phase of AIPerf's folders.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="A goal, such as isolation=crashes, or a value for all rows, such as round=2.",
        ),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop what an earlier source of the same name gave.")
    ] = False,
    form: FormatOption = Format.TABLE,
) -> None:
    """Store results that were measured elsewhere. Importing twice changes nothing."""
    from cotenant.exchange import importing, published
    from cotenant.exchange.imported_study import Destination, store_study

    flags = {"baseline": baseline, "arm": arm, "mode": mode, "device_kind": device_kind}
    given = read_params(None, assignments) | {k: v for k, v in flags.items() if v is not None}
    judged, described = importing.split_settings(given)
    if names := importing.published_names(paths):
        if described or study or credit or phase:
            raise InputError("a published study takes no options but a baseline, margin and goal")
        engine = _warehouse()
        done = [published.store_published(engine, Destination(n, settings=judged)) for n in names]
    else:
        sources = importing.read_sources(paths, described, judged, phase)
        name = importing.study_name(study, paths[0])
        credit = credit and importing.checked_text(credit)
        to = Destination(name, study is not None, replace, credit, judged)
        done = [store_study(_warehouse(), sources, to)]
    _print_imported(done, form)


def _warehouse() -> "Engine":
    from cotenant.cli.warehouse_access import warehouse_url
    from cotenant.exchange.access import owners_engine
    from cotenant.stack.state import WAREHOUSE_ROLE

    return owners_engine(warehouse_url(WAREHOUSE_ROLE))


def _print_imported(done: list["Imported"], form: Format) -> None:
    from cotenant.stack.progress import say
    from cotenant.stack.state import own_command

    rows = []
    for each in done:
        if each.clash:
            say(printable(f"Since {each.clash}, this is the study {each.name}; see --replace."))
        for source, is_new in each.sources:
            for note in source.notes:
                say(printable(f"{source.name}: {note}"))
            if unused := ", ".join(source.unused_columns):
                say(
                    printable(f"{source.name}: unused, but kept in results.imported_rows: {unused}")
                )
            points = sum(entry.point is not None for entry in source.entries)
            trials = sum(len(entry.trials) for entry in source.entries)
            status = "imported" if is_new else "already there"
            rows.append([each.study_id, each.name, source.name, points, trials, status])
        say(printable(f"Credit: {each.credit or 'none; if it is owed, give it with --credit'}"))
    print_rows(["study_id", "study", "source", "points", "fault_trials", "status"], rows, form)
    say(f"See it with: {own_command()} report {done[-1].study_id.hex[:8]} --out report.html")
