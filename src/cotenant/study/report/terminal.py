"""A report's verdicts and recommendation, for the terminal.

The points of a study or a run side by side, with each excluded metric marked.

The mode x fault matrix of a study or a run.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cotenant.common.text import listed, printable
from cotenant.config.goal import Goal
from cotenant.reporting.formats import Format, NumberText, print_note, print_rows, print_table
from cotenant.reporting.wording import goal_in_words, percent, words
from cotenant.study.report.report import Report
from cotenant.study.verdict.arms import ONLY_SCENARIO, Arm, baselines_of
from cotenant.study.verdict.facts import FIGURES, PERCENTILES, THROUGHPUTS, Point, Run
from cotenant.study.verdict.judgement import Judgement
from cotenant.study.verdict.readings import Readings, combined
from cotenant.study.verdict.slo import attainment

Row = dict[str, Any]
# Of one arm: by load, GPU, and whether they are kept from ranking.
_Groups = dict[tuple[float, str, bool], list[Point]]
_COLUMNS = (
    "concurrency",
    "mode",
    "tenants",
    "origin",
    "device_kind",
    "points",
    "tokens_per_s",
    "of_baseline_pct",
    *PERCENTILES,
    "requests",
    "failed_requests",
    "other_cpu_cores",
    "edge_error_pct",
    "unranked",
    "arm",
    "device",
    "joules_per_token",
    "load",
    "goodput_tokens_per_s",
    "slo_attainment_pct",
    "excluded",
    "models",
    "standing",
    "headline",
    "caveats",
    "caveat_codes",
)
_AUDITED = ("tokens_per_s", *PERCENTILES, "joules_per_token", "goodput_tokens_per_s")


def print_comparison(judgement: Judgement, form: Format) -> None:
    rows = level_rows(judgement)
    if form is not Format.TABLE:
        print_rows(_COLUMNS, [[row[name] for name in _COLUMNS] for row in rows], form)
    elif rows:
        print(printable(_title([run for run in judgement.study.runs if run.points])), end="\n\n")
        # Where there are intervals, a table of their own gives the ratios.
        _print_table(rows, not any(row["ratio_low"] for row in judgement.comparisons))
        print()
        for note in _notes(judgement, rows):
            print_note(note, sys.stdout)


def level_rows(judgement: Judgement) -> list[Row]:
    """One for each load and arm. Points that cannot be ranked get a row of their own."""
    arms, runs = judgement.arms, judgement.study.runs
    per_device = any(len({point.get("device") for point in run.points}) > 1 for run in runs)
    groups = {arm: _groups(judgement, arm, per_device) for arm in arms}
    # One that is in several scenarios is shown once.
    shown = {arm.name: arm for arm in arms}.values()
    standings = {(row["scenario"], row["arm"]): row for row in judgement.standings}
    rows = []
    for arm in shown:
        standing = standings[arm.scenario, arm.name]
        verdict = {k: standing[k] for k in ("standing", "headline", "caveats", "caveat_codes")}
        base = next(iter(baselines_of(arm, arms, judgement.baselines[:1])), None)
        for (load, device, is_unranked), points in sorted(groups[arm].items()):
            row: Row = arm.labels | {"load": load, "device": device, "models": arm.example.models}
            row |= _figures(points) | _audited_figures(arm, points, judgement.readings) | verdict
            reference = None if is_unranked or not base else _rate(groups[base], load, device)
            rate = row["tokens_per_s"]
            row["of_baseline_pct"] = (
                100 * rate / reference if reference and rate is not None else None
            )
            row["unranked"] = sorted(judgement.readings.flags(points, "tokens_per_s"))
            rows.append(row)
    return sorted(rows, key=lambda row: row["load"])


def _groups(judgement: Judgement, arm: Arm, per_device: bool) -> _Groups:
    groups = defaultdict(list)
    for point in (point for run in arm.runs for point in run.points):
        is_unranked = bool(judgement.readings.flags([point], "tokens_per_s"))
        groups[point.load, point.get("device") if per_device else "", is_unranked].append(point)
    return groups


def _rate(groups: _Groups, load: float, device: str) -> float | None:
    """On the same GPU where there is one, but not every mode can choose its GPUs."""
    anywhere = [p for (at, _, out), own in groups.items() if at == load and not out for p in own]
    return _combined("tokens_per_s", groups.get((load, device, False), anywhere))


def _combined(column: str, points: Sequence[Point]) -> float | None:
    known = [point for point in points if point.get(column) is not None]
    return combined(column, known) if known else None


def _figures(points: Sequence[Point]) -> Row:
    means = ("other_cpu_cores", "edge_error_pct", "slo_attainment_pct")
    return {
        "concurrency": points[0].get("concurrency"),
        "points": len(points),
        **{name: _combined(name, points) for name in means},
        **{name: _total(name, points) for name in ("requests", "failed_requests")},
    }


def _total(column: str, points: Sequence[Point]) -> int | None:
    counts = [point.get(column) for point in points]
    return None if None in counts else sum(counts)


def _audited_figures(arm: Arm, points: Sequence[Point], readings: Readings) -> Row:
    """Take each metric from the points where it is not excluded. If it is in all, say so."""
    row: Row = {"excluded": []}
    for name in _AUDITED:
        rounds = ([p for p in points if any(p is own for own in run.points)] for run in arm.runs)
        found = [reading for own in rounds if (reading := readings.read(own, name))]
        usable = [reading for reading in found if not reading.barred_by]
        row[name] = _combined(name, [p for reading in usable or found for p in reading.points])
        row["excluded"] += [name] * bool(found and not usable)
    goal = Goal.among(arm.example.settings)
    if goal.has_slo and attainment(points, goal, readings).met is None:
        row["excluded"].append("slo_attainment_pct")
    return row


def _title(runs: Sequence[Run]) -> str:
    def said(key: str) -> str:
        return "/".join(dict.fromkeys(str(run.settings[key]) for run in runs))

    first, models = runs[0], dict.fromkeys(name for run in runs for name in run.models)
    return (
        f"{first.device_kind.upper()} results, {first.origin}: {listed(models)} on "
        f"{said('engine')}, {said('input_tokens')} tokens in, {said('output_tokens')} out, "
        f"{'at most ' * (first.deviations is not None)}{said('duration_s')} s a point"
    )


def _print_table(rows: Sequence[Row], with_ratio: bool) -> None:
    def metric(name: str, form: str) -> Callable[[Row], object]:
        def cell(row: Row) -> object:
            if row[name] is None:
                return None
            return NumberText(f"{row[name]:{form}}" + "*" * (name in row["excluded"]))

        return cell

    columns: dict[str, Callable[[Row], object]] = {
        "load": lambda row: row["concurrency"] or f"{row['load']:.3g}/s",
        "mode": lambda row: row["arm"],
        "GPU": lambda row: row["device"] or None,
        "tenants": lambda row: row["tenants"],
        "tokens/s": metric("tokens_per_s", ".1f"),
        "% of\nbase": lambda row: _whole(row["of_baseline_pct"]) if with_ratio else None,
        "TTFT ms\np50": metric("ttft_p50_ms", ".0f"),
        "\np99": metric("ttft_p99_ms", ".0f"),
        "ITL ms\np50": metric("itl_p50_ms", ".1f"),
        "\np99 ": metric("itl_p99_ms", ".1f"),
        "requests\nok": lambda row: row["requests"],
        "\nfailed": lambda row: row["failed_requests"],
        "% in\nSLO": metric("slo_attainment_pct", ".1f"),
        "J per\ntoken": metric("joules_per_token", ".3g"),
    }
    if len({row["arm"] for row in rows}) == 1:
        del columns["% of\nbase"]
    known = {name: cell for name, cell in columns.items() if any(cell(r) is not None for r in rows)}
    print_table(list(known), [[cell(row) for cell in known.values()] for row in rows], decimals=1)


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _notes(judgement: Judgement, rows: Sequence[Row]) -> Iterator[str]:
    """Explain the table. What weakens its numbers is among the judgement's caveats."""
    load = "in flight on" if rows[0]["concurrency"] else "per second to"
    base = f" Base is {judgement.baselines[0]}, at equal load per device."
    yield (
        f"Load is requests {load} the device; tokens/s counts its common window."
        + base * (len(judgement.arms) > 1)
    )
    if others := [row["other_cpu_cores"] for row in rows if row["other_cpu_cores"] is not None]:
        yield f"Work other than the tenants' took {min(others):.2f} to {max(others):.2f} cores."
    if any(row["excluded"] for row in rows):
        yield "* Excluded, so it decides nothing. The caveats below say why."


# A row of the view `faults`, added up over a study's rounds.
Cell = Mapping[str, Any]


def print_faults(cells: Sequence[Cell], form: Format) -> None:
    """Standard output holds one table for programs, so they are pointed to the view."""
    if not cells:
        return
    if form is not Format.TABLE:
        print("- The fault trials are in the view results.faults.", file=sys.stderr)
        return
    if tried := [cell for cell in cells if cell["trials"]]:
        kind = tried[0]["device_kind"].upper()
        print(f"\n{kind} faults, {tried[0]['origin']}: what became of the offender's neighbours\n")
        columns = [
            "fault",
            "victim",
            "mode",
            "verdict",
            "survived",
            "slowdown",
            "stall ms",
            "back in s",
        ]
        print_table(columns, [_row(cell) for cell in tried], decimals=1)
        print("\n- Survived counts conclusive trials. Each figure is that of the worst trial.")
    for note in dict.fromkeys(_note(cell) for cell in cells if cell["reason"]):
        print(printable(f"- {note}."))


def _row(cell: Cell) -> list[object]:
    stall_ms = cell["longest_stall_ms"]
    return [
        *(cell[name] for name in ("fault", "victim", "arm", "verdict")),
        f"{cell['survived_trials']}/{cell['conclusive_trials']}",
        cell["worst_slowdown"],
        stall_ms and round(stall_ms),
        cell["longest_recovery_s"] or None,
    ]


def _note(cell: Cell) -> str:
    if not cell["trials"]:
        return f"{cell['fault']} does not apply to {cell['arm']}: {cell['reason']}"
    return f"Not all trials of {cell['fault']} count in {cell['arm']}: {cell['reason']}"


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
