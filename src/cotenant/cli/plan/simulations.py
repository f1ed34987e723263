"""What every `plan` command does with a simulation: run it, save it and write its report."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from cotenant.cli.options import require_writable, write_page
from cotenant.cli.warehouse_access import warehouse_url
from cotenant.common.paths import command_name
from cotenant.planning.report.report import SimulationReport
from cotenant.planning.simulations import with_stranded
from cotenant.planning.store.simulations import save_simulation
from cotenant.planning.sweep import Outcome, Simulation, Sweep, run_cases
from cotenant.stack.progress import say
from cotenant.stack.state import WAREHOUSE_ROLE
from cotenant.warehouse.connection import owners_engine

SaveOption = Annotated[
    bool, typer.Option("--save", help="Store the results in the warehouse, labelled simulated.")
]
ReportOption = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE", help="Also write a report, as one offline HTML file."),
]
WorkersOption = Annotated[
    int, typer.Option(min=0, max=1024, help="How many cores to use. 0 takes them all.")
]


def check_report_path(path: Path | None) -> None:
    """Refuse a bad `--report` path, so that the user hears of it before the simulation runs."""
    if path is not None:
        require_writable("--report", path)


def save_outputs(simulation: Simulation, save: bool, report: Path | None) -> None:
    """Write the report and store the simulation, as far as the options ask for each.

    The report comes first, since it needs no warehouse.
    """
    if report is None and not save:
        return
    simulation = with_stranded(simulation)
    if report is not None:
        write_page("--report", report, SimulationReport.unsaved(simulation).page())
    if save:
        _save(simulation)


def _save(simulation: Simulation) -> None:
    saved = save_simulation(owners_engine(warehouse_url(WAREHOUSE_ROLE)), simulation)
    say(f"Saved as the simulation {saved}. Its report: {command_name()} report {saved.hex[:8]}")


def run_with_progress(sweep: Sweep, workers: int) -> list[Outcome]:
    """Simulate every case on this machine, with a progress bar if there is a terminal."""
    cases = range(len(sweep.cases))
    return list(
        track(
            run_cases(sweep, cases, workers),
            "Simulating",
            total=len(cases),
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
    )
