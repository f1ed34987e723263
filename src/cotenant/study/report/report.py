"""The report of a study or run, and its HTML page, which serves Airflow and the offline file."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from cotenant.config.identity import PROBE_DAG_ID
from cotenant.power.report.tenant_energy import energy_section
from cotenant.probes.report.report import probes_section
from cotenant.reporting.caveats import NOTICE_CODES
from cotenant.reporting.charts import mode_colours
from cotenant.reporting.formats import Format, grouped
from cotenant.reporting.pages import Templates
from cotenant.reporting.report import OFFLINE, PageContext, Report
from cotenant.study.report import terminal
from cotenant.study.report.charts import ArmStyles, frontier_chart, timeline_chart, tradeoff_chart
from cotenant.study.report.content import TABLES, StudyContent
from cotenant.study.verdict.arms import ONLY_SCENARIO, arms_by_fact, by_scenario
from cotenant.study.verdict.capacity import common_throughput
from cotenant.study.verdict.facts import FIGURES
from cotenant.study.verdict.rows import ComparisonRow, EstimateRow
from cotenant.study.verdict.wording import causes

_TEMPLATES = Templates(
    "study",
    "power",
    "probes",
    causes=causes,
    goal_in_words=terminal.goal_in_words,
    label=lambda figure: FIGURES[figure].label if figure in FIGURES else figure,
)


class StudyReport(StudyContent, Report):
    """The report of a study, or of one run."""

    def page(self, context: PageContext = OFFLINE) -> str:
        judgement = self.judgement
        modes = {arm.name: arm.mode for arm in judgement.arms}
        colours = mode_colours(modes.values())
        styles = ArmStyles(modes, colours)
        general = [caveat for caveat in self.caveats if caveat.scenario is None]
        may_see_probes = context.may_see({"dag_id": PROBE_DAG_ID, "dag_ids": []})
        nearest = self.nearest_probes if may_see_probes else []
        return _TEMPLATES.render(
            "study/report.html",
            report=self,
            subject=self.subject,
            goal=judgement.goal,
            base=context.base,
            query=context.query and f"?{context.query}",
            is_live=self.subject["status"] == "running",
            refresh=context.should_refresh(self.subject["status"]),
            colour={arm: colours[mode] for arm, mode in modes.items()},
            scenarios=[_scenario(self, name, styles) for name in by_scenario(judgement.arms)],
            timeline=timeline_chart(self.timeline, self.runs, self.points, self.injections, styles),
            energy=energy_section(self.tenant_energy),
            setup=arms_by_fact(judgement.study.runs),
            tables=TABLES,
            probes=probes_section(self.connection, self.sidecar_probes, nearest),
            simulations=list(filter(context.may_see, self.simulations)),
            notices=[caveat for caveat in general if caveat.code in NOTICE_CODES],
            caveats=[caveat for caveat in general if caveat.code not in NOTICE_CODES],
            figure_count=len(FIGURES),
            single_tenant_arms={arm.name for arm in judgement.arms if arm.tenants == 1},
        )

    def print(self, form: Format) -> None:
        terminal.print_standings(self, form)

    def print_result(self, form: Format) -> None:
        terminal.print_result(self, form)

    def failure_causes(self) -> list[str]:
        of_runs = [f"{run['arm']}: {run['failure']}" for run in self.runs if run["failure"]]
        of_study = self.subject["failure"] if self.subject["kind"] == "study" else None
        return [of_study, *of_runs] if of_study else of_runs


def _scenario(content: StudyContent, name: str, styles: ArmStyles) -> dict[str, Any]:
    """Return the advice, tables and charts that the page shows for one scenario."""
    judgement = content.judgement
    estimates = [row for row in judgement.estimates if row["scenario"] == name]
    frontier = [row for row in judgement.frontier if row["scenario"] == name]
    throughput = common_throughput(by_scenario(judgement.arms)[name])
    usable = Counter(row["figure"] for row in estimates if not row["barred_by"])
    charts = []
    for kind, limit_ms in (
        ("ttft", judgement.goal.slo_ttft_ms),
        ("itl", judgement.goal.slo_itl_ms),
    ):
        # Draw the p99, unless the median has more values that are not excluded.
        for latency in sorted((f"{kind}_p99_ms", f"{kind}_p50_ms"), key=lambda f: -usable[f]):
            if chart := tradeoff_chart(estimates, throughput, latency, limit_ms, styles):
                charts.append(chart)
                break
    # Where the loads are equal, the comparison per tenant would repeat the one per device.
    comparisons = [
        row
        for row in judgement.comparisons
        if row["scenario"] == name
        if row["basis"] == "per_device" or row["load"] != row["baseline_load"]
    ]
    return {
        "name": None if name == ONLY_SCENARIO else name,
        "advice": next(advice for advice in judgement.advice if advice.scenario == name),
        "caveats": [caveat for caveat in content.caveats if caveat.scenario == name],
        "standings": [row for row in judgement.standings if row["scenario"] == name],
        "charts": charts,
        "estimates": _pivot(estimates),
        "comparisons": {
            key: _pivot(rows) for key, rows in grouped(comparisons, "baseline", "basis").items()
        },
        "frontier": frontier,
        "frontier_chart": frontier_chart(frontier, styles),
    }


def _pivot(rows: Sequence[EstimateRow | ComparisonRow]) -> dict[str, Any]:
    """Arrange rows as a table with a line for each arm and load, and a column for each metric."""
    lines = grouped(rows, "arm", "load").values()
    return {
        "figures": [name for name in FIGURES if any(row["figure"] == name for row in rows)],
        "lines": [(line[0], {row["figure"]: row for row in line}) for line in lines],
        "rows": rows,
    }
