"""The points of a study or a run side by side, with what a reader must know to trust them."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cotenant.analysis.decision.arms import Arm, by_scenario
from cotenant.analysis.decision.baselines import baselines_of
from cotenant.analysis.decision.facts import Point, Run
from cotenant.analysis.decision.figures import PERCENTILES
from cotenant.analysis.decision.judgement import Judgement
from cotenant.analysis.decision.readings import combined
from cotenant.analysis.decision.setups import arms_by_fact
from cotenant.plain_text import printable
from cotenant.report.formats import Format, print_note, print_rows, print_table
from cotenant.report.wording import words

Row = dict[str, Any]
# Of one arm: by load, GPU, and whether they are kept from ranking.
_Groups = dict[tuple[float, str, bool], list[Point]]
# What cotenant itself needs at most: Airflow with Kubernetes, and each tenant's load generator.
_OWN_CORES = 0.5
_OWN_CORES_PER_TENANT = 0.1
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
)


def print_comparison(judgement: Judgement, form: Format) -> None:
    rows = level_rows(judgement)
    if form is not Format.TABLE:
        print_rows(_COLUMNS, [[row[name] for name in _COLUMNS] for row in rows], form)
    elif rows:
        print(printable(_title([run for run in judgement.study.runs if run.points])), end="\n\n")
        # Where there are intervals, a table of their own gives the ratios.
        _print_table(rows, not any(row["ratio_low"] for row in judgement.comparisons))
        print()
    for note in _notes(judgement, rows) if rows else []:
        print_note(note, sys.stdout if form is Format.TABLE else sys.stderr)


def level_rows(judgement: Judgement) -> list[Row]:
    """One for each load and arm. Points that cannot be ranked get a row of their own."""
    arms, runs = judgement.arms, judgement.study.runs
    per_device = any(len({point.get("device") for point in run.points}) > 1 for run in runs)
    groups = {arm: _groups(judgement, arm, per_device) for arm in arms}
    # One that is in several scenarios is shown once.
    shown = {arm.name: arm for arm in arms}.values()
    rows = []
    for arm in shown:
        base = next(iter(baselines_of(arm, arms, judgement.baselines[:1])), None)
        for (load, device, is_unranked), points in sorted(groups[arm].items()):
            row: Row = arm.labels | {"load": load, "device": device} | _figures(points)
            reference = None if is_unranked or not base else _rate(groups[base], load, device)
            rate = row["tokens_per_s"]
            row["of_baseline_pct"] = (
                100 * rate / reference if reference and rate is not None else None
            )
            row["unranked"] = sorted(judgement.readings.flags(points, "tokens_per_s"))
            rows.append(row)
    return sorted(rows, key=lambda row: row["load"])


def busy_machine_cores(rows: Sequence[Row]) -> float | None:
    """The most that other work took at any level, if cotenant's own cannot explain it."""
    most: float = max((row["other_cpu_cores"] or 0 for row in rows), default=0)
    tenants = max((row["tenants"] or 0 for row in rows), default=0)
    return most if most > _OWN_CORES + _OWN_CORES_PER_TENANT * tenants else None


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
    means = (
        "tokens_per_s",
        "other_cpu_cores",
        "edge_error_pct",
        "joules_per_token",
        "goodput_tokens_per_s",
        "slo_attainment_pct",
    )
    return {
        "concurrency": points[0].get("concurrency"),
        "points": len(points),
        **{name: _combined(name, points) for name in (*means, *PERCENTILES)},
        **{name: sum(p.get(name) for p in points) for name in ("requests", "failed_requests")},
    }


def _title(runs: Sequence[Run]) -> str:
    def said(key: str) -> str:
        return "/".join(dict.fromkeys(str(run.settings[key]) for run in runs))

    first = runs[0]
    return (
        f"{first.device_kind.upper()} results, {first.origin}: {said('model')} on "
        f"{said('engine')}, {said('input_tokens')} tokens in, {said('output_tokens')} out, "
        f"{'at most ' * (first.deviations is not None)}{said('duration_s')} s a point"
    )


def _print_table(rows: Sequence[Row], with_ratio: bool) -> None:
    columns: dict[str, Callable[[Row], object]] = {
        "load": lambda row: row["concurrency"] or f"{row['load']:.3g}/s",
        "mode": lambda row: row["arm"] + ("*" if row["unranked"] else ""),
        "GPU": lambda row: row["device"] or None,
        "tenants": lambda row: row["tenants"],
        "tokens/s": lambda row: row["tokens_per_s"],
        "% of\nbase": lambda row: _whole(row["of_baseline_pct"]) if with_ratio else None,
        "TTFT ms\np50": lambda row: _whole(row["ttft_p50_ms"]),
        "\np99": lambda row: _whole(row["ttft_p99_ms"]),
        "ITL ms\np50": lambda row: row["itl_p50_ms"],
        "\np99 ": lambda row: row["itl_p99_ms"],
        "requests\nok": lambda row: row["requests"],
        "\nfailed": lambda row: row["failed_requests"],
        "% in\nSLO": lambda row: row["slo_attainment_pct"],
        "J per\ntoken": lambda row: row["joules_per_token"] and f"{row['joules_per_token']:.3g}",
    }
    if len({row["arm"] for row in rows}) == 1:
        del columns["% of\nbase"]
    known = {name: cell for name, cell in columns.items() if any(cell(r) is not None for r in rows)}
    print_table(list(known), [[cell(row) for cell in known.values()] for row in rows], decimals=1)


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _notes(judgement: Judgement, rows: Sequence[Row]) -> Iterator[str]:
    runs = [run for run in judgement.study.runs if run.points]
    load = "in flight on" if rows[0]["concurrency"] else "per second to"
    base = f" Base is {judgement.baselines[0]}, at equal load per device."
    yield (
        f"Load is requests {load} the device; tokens/s counts its common window."
        + base * (len(judgement.arms) > 1)
    )
    if any(run.device_kind == "cpu" for run in runs):
        yield "These are CPU cores. Nothing here carries over to a GPU."
    yield from _disturbances(runs, rows)
    if any(row["rounds"] == 1 for row in judgement.comparisons):
        yield "One round gives no interval, so a small difference may be noise."
    for row in (row for row in rows if row["unranked"]):
        yield f"* {row['arm']} at load {row['load']:g} is not ranked: {', '.join(row['unranked'])}."
    if flags := sorted({row["flag"] for row in judgement.audit}):
        yield f"Audit flags, which the report explains: {', '.join(map(words, flags))}."
    for peers in by_scenario(judgement.arms).values():
        for name, values in arms_by_fact([run for arm in peers for run in arm.runs]).items():
            if len(values) > 1:
                found = (f"{value} in {', '.join(arms)}" for value, arms in values.items())
                yield f"The setups differ in {name}: {'; '.join(found)}."
    if deviations := dict.fromkeys(each for run in runs for each in run.deviations or []):
        yield f"Unlike the published study: {'; '.join(deviations)}."


def _disturbances(runs: Sequence[Run], rows: Sequence[Row]) -> Iterator[str]:
    if any(run.setup.get("load_shares_device") for run in runs):
        yield "The load generator ran on the cores being measured."
    if others := [row["other_cpu_cores"] for row in rows if row["other_cpu_cores"] is not None]:
        yield f"Work other than the tenants' took {min(others):.2f} to {max(others):.2f} cores."
        if busy_machine_cores(rows):
            yield "That is a busy machine, which harms some modes more than others. Run it again."
    if errors := [row["edge_error_pct"] for row in rows if row["edge_error_pct"] is not None]:
        yield (
            f"Requests cut by the window's edges move tokens/s by {min(errors):+.0f}% to "
            f"{max(errors):+.0f}%."
        )
