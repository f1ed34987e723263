"""A report's verdicts and recommendation, for the terminal."""

import sys

from cotenant.analysis.decision.arms import ONLY_SCENARIO
from cotenant.analysis.decision.figures import FIGURES, THROUGHPUTS
from cotenant.report.comparison import print_comparison
from cotenant.report.faults import print_faults
from cotenant.report.formats import Format, print_note, print_rows, print_table
from cotenant.report.report import Report
from cotenant.report.wording import goal_in_words, percent, words


def print_result(report: Report, form: Format) -> None:
    """Of a DAG run that has ended. For programs, standard output holds its points alone."""
    print_comparison(report.judgement, form)
    if form is Format.TABLE:
        _print_verdicts(report)
        _print_published(report)
    print_faults(report.faults, form)
    if form is Format.TABLE and (len(report.judgement.arms) > 1 or report.judgement.goal.has_slo):
        print()
        _print_advice(report)


def print_standings(report: Report, form: Format) -> None:
    if form is Format.TABLE:
        _print_advice(report)
    else:
        rows = report.judgement.standings
        print_rows(list(rows[0]) if rows else [], [list(row.values()) for row in rows], form)


def _print_advice(report: Report) -> None:
    subject, file = report.subject, sys.stdout
    if not report.advice:
        print_note("Nothing has been stored, so there is no recommendation.", file)
        return
    title = f"{subject['device_kind'].upper()} results, {subject['origin']}."
    print_note(f"{title} The goal: {goal_in_words(report.judgement.goal)}", file, "")
    for advice in report.advice:
        scenario = "" if advice.scenario == ONLY_SCENARIO else f"With {advice.scenario}: "
        print(file=file)
        print_note(scenario + advice.headline, file, "")
        for sentence in advice.sentences:
            print_note(sentence, file)
    if subject["credit"]:
        print(file=file)
        print_note(f"Credit: {subject['credit']}", file, "")


def _print_published(report: Report) -> None:
    columns = ["arm", "load", "figure", "measured", "published", "ratio"]
    if rows := [row for row in report.published if row["figure"] in THROUGHPUTS]:
        print("\nBeside the published study, whose figures are imported\n")
        print_table(columns, [[row[name] for name in columns] for row in rows])
        print_note(f"Credit: {rows[0]['credit']}", sys.stdout)


def _print_verdicts(report: Report) -> None:
    """Of throughput, where there are intervals. The report has the rest."""
    rows = [
        [
            f"{row['load']:g}",
            row["arm"],
            row["baseline"],
            FIGURES[row["figure"]].label,
            percent(row["ratio"]),
            f"{percent(row['ratio_low'])} to {percent(row['ratio_high'])}",
            words(row["verdict"]),
        ]
        for row in report.judgement.comparisons
        if row["figure"] in THROUGHPUTS and row["basis"] == "per_device" and row["ratio_low"]
    ]
    if rows:
        print()
        print_table(["load", "arm", "against", "figure", "ratio", "95% interval", "verdict"], rows)
