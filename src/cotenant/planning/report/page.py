"""A simulation's report as HTML. One page serves Airflow and the offline file."""

import hashlib
from functools import cache
from typing import Any

from cotenant.common.tables.table import InputFile
from cotenant.planning.behaviour import Behaviour, notes
from cotenant.planning.params import examples_folder
from cotenant.planning.queueing.workloads import unused_options
from cotenant.planning.report.placement import placement_parts
from cotenant.planning.report.queueing import bursting_parts
from cotenant.planning.report.report import SimulationReport
from cotenant.planning.report.sizing import fleet_parts
from cotenant.planning.stranded.devices import in_words
from cotenant.planning.stranded.files import reduced
from cotenant.reporting.pages import render


def simulation_page(report: SimulationReport, base: str | None = None) -> str:
    """`base` is where the plugin is mounted; without it, the page links to nothing."""
    subject = report.subject
    behaviours = [Behaviour.model_validate(each) for each in subject["behaviours"]]
    return render(
        "simulated/report.html",
        report=report,
        subject=subject,
        base=base,
        refresh=subject["status"] == "running" and base is not None,
        behaviours=[(each, notes(each)) for each in behaviours],
        is_made_up=any(each["sha256"] in _example_hashes() for each in report.inputs),
        stranded_notes=[in_words(each) for each in (report.stranded or {}).get("notes", [])],
        unused=_unused_settings(report),
        **_parts(report),
    )


def _unused_settings(report: SimulationReport) -> set[str]:
    """A file that is replayed has no use for the generators' defaults."""
    dataset = report.outcomes[0]["settings"].get("dataset") if report.outcomes else None
    return unused_options(dataset) if dataset else set()


def _parts(report: SimulationReport) -> dict[str, Any]:
    if not report.outcomes:
        return {}
    if report.subject["kind"] == "place":
        return placement_parts(report.outcomes, report.results)
    if report.subject["kind"] == "burst":
        return bursting_parts(report.cases, list(report.outcomes[0]["settings"]))
    return fleet_parts(report.table("cases"))


@cache
def _example_hashes() -> set[str]:
    files = (InputFile.read(path) for path in examples_folder().iterdir() if path.is_file())
    return {hashlib.sha256(reduced(file).content).hexdigest() for file in files}
