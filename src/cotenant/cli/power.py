"""The `power` commands, which train, list, export and apply power models."""

from pathlib import Path
from typing import Annotated

import typer

from cotenant.cli.options import FormatOption, require_writable, warn, write_page
from cotenant.cli.warehouse_access import warehouse_url
from cotenant.common.errors import InputError
from cotenant.common.files import write_whole
from cotenant.common.input_files import read_limited
from cotenant.power.logs.fitting import fit_table, predict_table
from cotenant.power.logs.reading import POWER_NAMES, PowerTable
from cotenant.power.params import TableChoices
from cotenant.power.report.report import CHOSEN_COLUMNS
from cotenant.power.report.table_fit import TableFit
from cotenant.power.store.models import chosen_models, find_model, model_content
from cotenant.power.train.model import FORMAT, MAX_MODEL_BYTES, PowerModel
from cotenant.power.train.outcome import Outcome
from cotenant.reporting.formats import Format, print_rows
from cotenant.stack.progress import say_each
from cotenant.warehouse.reading import connect

PowerColumn = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The column of measured watts, if it is not power_w."),
]


def fit(
    train: Annotated[Path, typer.Option(metavar="FILE", help="A CSV table of watts and features.")],
    test: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Another, to try the models on. It plays no part in the choice."
        ),
    ] = None,
    trainer: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this trainer. Repeatable.")
    ] = None,
    feature: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this column. Repeatable.")
    ] = None,
    power_column: PowerColumn = None,
    isolator: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Model DynPower: none, min, profile or trainer."),
    ] = None,
    max_mae_w: Annotated[float, typer.Option(help="The gate, in watts.")] = 10,
    max_mape_pct: Annotated[float, typer.Option(help="The gate, in percent.")] = 20,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the best model, as JSON.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report, as one offline HTML file.")
    ] = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Train power models on a table, and choose one on held-out workloads. Needs no stack."""
    given = {"max_mae_w": max_mae_w, "max_mape_pct": max_mape_pct, "isolator": isolator}
    choices = TableChoices.parse(given | {"trainers": ", ".join(trainer or ["all"])}, "the options")
    if out:
        _require_model_path(out)
    if report:
        require_writable("--report", report)
    power = [power_column] if power_column else POWER_NAMES
    tables = [PowerTable.read(path, power) for path in (train, test) if path]
    samples = tables[0].samples(power, feature or None)
    tested = tables[1].samples(power, list(samples.features)) if test else None

    outcome = fit_table(samples, choices.isolator, choices.trainers, choices)
    settings = {"train": train.name, "test": test and test.name} | choices.model_dump()
    result = TableFit(outcome, tested, settings, [note for each in tables for note in each.notes])
    result.print(form)
    if report:
        write_page("--report", report, result.report.page())
    if out:
        _write_model(out, _model_to_write(outcome))


def predict(
    model: Annotated[Path, typer.Option(metavar="FILE", help="From power fit or power export.")],
    data: Annotated[Path, typer.Option(metavar="FILE", help="A CSV table of its features.")],
    power_column: PowerColumn = None,
    form: FormatOption = Format.TABLE,
) -> None:
    """Estimate the watts of each row of a table. Needs no stack."""
    loaded = PowerModel.from_bytes(read_limited(model, MAX_MODEL_BYTES), str(model))
    columns, notes = predict_table(
        loaded, PowerTable.read(data, loaded.feature_names), power_column
    )
    print_rows(list(columns), list(zip(*columns.values(), strict=True)), form)
    say_each([*notes, *_gate_warnings(loaded)])


def models(form: FormatOption = Format.TABLE) -> None:
    """List the models that power runs have chosen, the latest first."""
    with connect(warehouse_url()) as connection:
        rows = chosen_models(connection)
    ids = ("model_id", "job_id")
    if form is Format.TABLE:
        rows = [row | {name: row[name].hex[:8] for name in ids} for row in rows]
    columns = (*ids, "node_type", "device_kind", *CHOSEN_COLUMNS)
    print_rows(columns, [[row[name] for name in columns] for row in rows], form)


def export(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The JSON file.")],
    subject: Annotated[
        str | None,
        typer.Argument(metavar="[ID]", help="A model, or a power run. By default the latest run."),
    ] = None,
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="Of a run: its DynPower model, not its AbsPower one.")
    ] = False,
) -> None:
    """Write a stored model to a file."""
    _require_model_path(out)
    with connect(warehouse_url()) as connection:
        row = find_model(connection, subject, "DynPower" if dynamic else "AbsPower")
        if dynamic and row["output"] != "DynPower":
            warn(f"--dynamic has no effect: that id names a model of {row['output']}")
        _write_model(out, PowerModel.from_bytes(model_content(connection, row)))


def _model_to_write(outcome: Outcome) -> PowerModel:
    """Return the chosen model, or the only candidate if just one trainer was asked for."""
    best = outcome.candidates[0] if len(outcome.candidates) == 1 else outcome.chosen
    if best is None or best.model is None:
        raise InputError("--out: no model is chosen, so none is written; --trainer names one")
    return best.model


def _require_model_path(out: Path) -> None:
    """Refuse a path for a model if it cannot be written or names another kind of file."""
    if out.is_dir() or not out.absolute().parent.is_dir():
        raise InputError(f"--out: {out} is a folder, or lies in one that does not exist")
    try:
        if out.is_file() and out.stat().st_size:
            with out.open("rb") as file:
                if FORMAT.encode() not in file.read(200):
                    raise InputError(f"--out: {out} is not a power model, and would be overwritten")
    except OSError as error:
        raise InputError(f"--out: {out}: {error.strerror}") from None


def _write_model(out: Path, model: PowerModel) -> None:
    try:
        write_whole(out, model.to_bytes())
    except OSError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from None
    say_each(
        [f"Wrote {model.trainer} for {model.output} to {out.absolute()}", *_gate_warnings(model)]
    )


def _gate_warnings(model: PowerModel) -> list[str]:
    reason = model.assessment.reason
    return [] if model.assessment.gate == "passed" else [f"It has not passed the gate: {reason}."]
