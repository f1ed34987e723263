"""The report and the list of studies as HTML. One page serves Airflow and the offline file."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cotenant.config.identity import PROBE_DAG_ID
from cotenant.power.report.tenant_energy import energy_section
from cotenant.probes.report import probes_section
from cotenant.reporting.charts import ArmStyles, frontier_chart, mode_colours, tradeoff_chart
from cotenant.reporting.formats import grouped
from cotenant.reporting.pages import render
from cotenant.study.report.report import TABLES, Report
from cotenant.study.report.timeline import timeline_chart
from cotenant.study.verdict.arms import ONLY_SCENARIO, arms_by_fact, by_scenario
from cotenant.study.verdict.capacity import common_throughput
from cotenant.study.verdict.facts import FIGURES

Row = Mapping[str, Any]
# The codes of the caveats that stand above the recommendation.
_NOTICES = ("running", "stopped", "failed", "imported", "simulated", "cpu")


def report_page(
    report: Report,
    base: str | None = None,
    query: str = "",
    may_see: Callable[[Row], bool] = lambda _: True,
) -> str:
    """`base` is where the plugin is mounted; without it, the page links to nothing."""
    judgement = report.judgement
    modes = {arm.name: arm.mode for arm in judgement.arms}
    colours = mode_colours(modes.values())
    styles = ArmStyles(modes, colours)
    is_live = report.subject["status"] == "running"
    general = [row for row in judgement.caveats if row["scenario"] is None]
    nearest = report.nearest_probes if may_see({"dag_id": PROBE_DAG_ID, "dag_ids": []}) else []
    return render(
        "report.html",
        report=report,
        subject=report.subject,
        goal=judgement.goal,
        base=base,
        query=query and f"?{query}",
        is_live=is_live,
        refresh=bool(is_live and base is not None),
        colour={arm: colours[mode] for arm, mode in modes.items()},
        scenarios=[_scenario(report, name, styles) for name in by_scenario(judgement.arms)],
        timeline=timeline_chart(
            report.timeline, report.runs, report.points, report.injections, styles
        ),
        energy=energy_section(report.tenant_energy),
        setup=arms_by_fact(judgement.study.runs),
        tables=TABLES,
        probes=probes_section(report.connection, report.watchers, nearest),
        simulations=list(filter(may_see, report.simulations)),
        notices=[row for row in general if row["code"] in _NOTICES],
        caveats=[row for row in general if row["code"] not in _NOTICES],
        figure_count=len(FIGURES),
        alone={arm.name for arm in judgement.arms if arm.tenants == 1},
    )


def _scenario(report: Report, name: str, styles: ArmStyles) -> dict[str, Any]:
    judgement = report.judgement

    def own(rows: Iterable[Row]) -> list[Row]:
        return [row for row in rows if row["scenario"] == name]

    estimates = own(judgement.estimates)
    throughput = common_throughput(by_scenario(judgement.arms)[name])
    usable = Counter(row["figure"] for row in estimates if not row["barred_by"])
    charts = []
    for kind, limit_ms in (
        ("ttft", judgement.goal.slo_ttft_ms),
        ("itl", judgement.goal.slo_itl_ms),
    ):
        # The tail, unless the median has more marks that are not excluded.
        for latency in sorted((f"{kind}_p99_ms", f"{kind}_p50_ms"), key=lambda f: -usable[f]):
            if chart := tradeoff_chart(estimates, throughput, latency, limit_ms, styles):
                charts.append(chart)
                break
    # Where the loads are the same, the other basis is the same comparison.
    compared = [
        row
        for row in own(judgement.comparisons)
        if row["basis"] == "per_device" or row["load"] != row["baseline_load"]
    ]
    return {
        "name": None if name == ONLY_SCENARIO else name,
        "advice": next(each for each in judgement.advice if each.scenario == name),
        "caveats": own(judgement.caveats),
        "standings": own(judgement.standings),
        "charts": charts,
        "estimates": _pivot(estimates),
        "comparisons": {
            key: _pivot(rows) for key, rows in grouped(compared, "baseline", "basis").items()
        },
        "frontier": own(judgement.frontier),
        "frontier_chart": frontier_chart(own(judgement.frontier), styles),
    }


def _pivot(rows: Sequence[Row]) -> dict[str, Any]:
    """A line for each arm and load, and a column for each figure."""
    lines = grouped(rows, "arm", "load").values()
    return {
        "figures": [name for name in FIGURES if any(row["figure"] == name for row in rows)],
        "lines": [(own[0], {row["figure"]: row for row in own}) for own in lines],
        "rows": rows,
    }
