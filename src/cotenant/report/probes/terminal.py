"""What probes found, for the terminal. For programs, standard output holds the figures alone."""

import sys
from collections.abc import Sequence

from cotenant.report import wording
from cotenant.report.formats import Format, print_note, print_rows, print_table
from cotenant.report.probes.findings import Findings, Row

_FIGURE_KEYS = ("pod", "node", "metric", "labels", "unit", "mean", "lowest", "highest", "samples")
_PROBE_KEYS = ("probe", "status", "origin", "device_kind")


def figure_rows(found: Sequence[Findings]) -> list[dict[str, object]]:
    return [
        {key: each.probe.get(key) for key in _PROBE_KEYS} | row
        for each in found
        for row in each.figures
    ]


def print_findings(found: Sequence[Findings], form: Format) -> None:
    if form is not Format.TABLE:
        columns = [*_PROBE_KEYS, *_FIGURE_KEYS]
        print_rows(columns, [[row[key] for key in columns] for row in figure_rows(found)], form)
    for each in found:
        if form is Format.TABLE:
            _print_figures(each)
        print_remarks(each, form)


def print_remarks(findings: Findings, form: Format) -> None:
    file, name = sys.stdout if form is Format.TABLE else sys.stderr, findings.probe["probe"]
    if failure := findings.probe["failure"]:
        ending = "was stopped" if findings.probe["status"] == "stopped" else "failed"
        print_note(f"{name} {ending}: {failure}", file)
    for flag in findings.flags:
        print_note(f"{name}, {flag['pod']}: {flag['flag']}: {flag['reason']}", file)
    for caveat in findings.caveats:
        print_note(f"{name}: {caveat}", file)


def _print_figures(findings: Findings) -> None:
    probe, figures = findings.probe, findings.figures
    nodes = f" on {wording.listed(probe['nodes'])}" if probe.get("nodes") else ""
    tested = f", testing {probe['storage']}" if probe.get("storage") else ""
    print()
    print_note(f"{probe['probe']}{nodes}{tested}: {probe['status']}", sys.stdout, "")
    if not figures:
        return
    has_series = any(row["samples"] > 1 for row in figures)
    numbers = ["mean", "lowest", "highest", "samples"] if has_series else ["mean"]

    def cells(row: Row) -> list[object]:
        return [row["metric"], findings.subject_of(row), *(row[k] for k in numbers), row["unit"]]

    print()
    header = ["metric", "of", *(numbers if has_series else ["value"]), "unit"]
    print_table(header, [cells(row) for row in figures], decimals=2)
