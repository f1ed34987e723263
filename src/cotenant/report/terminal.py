"""A report's verdicts and recommendation, for the terminal."""

import sys

from cotenant.analysis.decision.arms import ONLY_SCENARIO
from cotenant.analysis.decision.figures import FIGURES, THROUGHPUTS
from cotenant.report.comparison import print_comparison
from cotenant.report.faults import print_faults
from cotenant.report.formats import Format, print_note, print_rows, print_table
from cotenant.report.report import Report
from cotenant.report.wording import goal_in_words, listed, percent, words


def print_result(report: Report, form: Format) -> None:
    """Of a DAG run that has ended. For programs, standard output holds its points alone."""
    print_comparison(report.judgement, form)
    if form is Format.TABLE:
        _print_verdicts(report)
        _print_published(report)
    print_faults(report.faults, form)
    if form is Format.TABLE:
        print()
    _print_advice(report, form)


def print_standings(report: Report, form: Format) -> None:
    if form is not Format.TABLE:
        rows = report.judgement.standings
        print_rows(list(rows[0]) if rows else [], [list(row.values()) for row in rows], form)
    _print_advice(report, form)


def _print_advice(report: Report, form: Format) -> None:
    """Print the verdict and its caveats; to standard error if a program reads the output."""
    subject, judgement = report.subject, report.judgement
    file = sys.stdout if form is Format.TABLE else sys.stderr
    if subject["device_kind"]:
        models = f": {listed(subject['models'])}" if subject["models"] else ""
        title = f"{subject['device_kind'].upper()} results, {subject['origin']}{models}."
        print_note(f"{title} The goal: {goal_in_words(judgement.goal)}", file, "")
    has_scenarios = len(judgement.advice) > 1
    for advice in judgement.advice:
        scenario = "" if advice.scenario == ONLY_SCENARIO else f"With {advice.scenario}: "
        print(file=file)
        print_note(scenario + advice.headline, file, "")
        own = [row["text"] for row in judgement.caveats if row["scenario"] == advice.scenario]
        for sentence in (*advice.sentences, *own):
            print_note(sentence, file)
    if general := [row["text"] for row in judgement.caveats if row["scenario"] is None]:
        print("\nCaveats of every scenario:" if has_scenarios else "\nCaveats:", file=file)
        for text in general:
            print_note(text, file)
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
        if row["verdict"] != "not_ranked"
    ]
    if rows:
        print()
        print_table(["load", "arm", "against", "figure", "ratio", "95% interval", "verdict"], rows)
