"""Computes a study's audit, comparisons, ranking and advice. It is the package's entry point."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from cotenant.config.params import Goal
from cotenant.reporting.report import Caveat
from cotenant.study.verdict.arms import Arm, baseline_names, by_scenario, group_arms
from cotenant.study.verdict.audit import audit_points
from cotenant.study.verdict.capacity import Capacity, capacities, point_attainment
from cotenant.study.verdict.caveats import caveats_of
from cotenant.study.verdict.comparisons import comparison_rows
from cotenant.study.verdict.facts import StudyFacts
from cotenant.study.verdict.history import history_entries
from cotenant.study.verdict.readings import Readings, estimate_rows
from cotenant.study.verdict.rows import (
    AuditRow,
    CaveatColumns,
    CaveatRow,
    ComparisonRow,
    EstimateRow,
    FrontierRow,
    HistoryEntry,
    RecommendationRow,
    SloVerdictRow,
    StandingRow,
)
from cotenant.study.verdict.standings import Advice, RankedArm, advise, frontier_rows, rank_arms


class Judgement:
    """The audit, comparisons, standings and recommendation of one study, computed on demand.

    A property that returns rows is named after the view that stores them. The study's own goal and
    baselines are used, unless `goal` replaces parts of the goal or `baselines` names others.
    """

    def __init__(
        self,
        study: StudyFacts,
        goal: Mapping[str, Any] | None = None,
        baselines: Sequence[str] = (),
    ) -> None:
        self.study = study
        self._chosen = dict(goal or {})
        self.goal = Goal.from_settings({**study.settings, **self._chosen})
        self.baselines = list(baselines) or baseline_names(study)
        self.arms = group_arms(study)
        self.readings = Readings(audit_points(self.arms, study))

    @cached_property
    def audit(self) -> list[AuditRow]:
        return [
            {"point_id": point_id, "flag": flag, "reason": reason, "bars": list(bars)}
            for point_id, flags in self.readings.audit.items()
            for flag, reason, bars in flags
        ]

    @cached_property
    def slo_verdicts(self) -> list[SloVerdictRow]:
        """Whether each point met the SLO that it ran with.

        It is stored for the SQL views to read, so that they agree with the report.
        """
        return [
            {"point_id": point.point_id, "met": point_attainment(point, goal, self.readings).met}
            for run in self.study.runs
            if (goal := Goal.from_settings(run.settings)).has_slo
            for point in run.points
        ]

    @cached_property
    def estimates(self) -> list[EstimateRow]:
        return estimate_rows(self.arms, self.readings)

    @cached_property
    def comparisons(self) -> list[ComparisonRow]:
        return comparison_rows(self.arms, self.baselines, self.readings, self.study.margin_pct)

    @cached_property
    def standings(self) -> list[StandingRow]:
        """Return each configuration's row of the ranking, with its caveats and the headline."""
        headlines = {each.scenario: each.headline for each in self.advice}
        return [
            {
                **row,
                "headline": headlines[row["scenario"]],
                **self.caveat_columns(row["scenario"], row["arm"]),
            }
            for row, _, _ in self.ranking
        ]

    @cached_property
    def advice(self) -> list[Advice]:
        return advise(self.study, self.arms, self.ranking, self._goal_of)

    @cached_property
    def recommendations(self) -> list[RecommendationRow]:
        return [
            {
                "scenario": each.scenario,
                "answer": each.answer,
                "arms": each.arms,
                "headline": each.headline,
                "sentences": each.sentences,
                "models": self.study.models,
                **self.caveat_columns(each.scenario),
            }
            for each in self.advice
        ]

    @cached_property
    def caveats(self) -> list[CaveatRow]:
        return [
            {
                "position": position,
                "code": each.code,
                "text": each.text,
                "scenario": each.scenario,
                "arms": list(each.arms),
            }
            for position, each in enumerate(self._caveats, start=1)
        ]

    @cached_property
    def frontier(self) -> list[FrontierRow]:
        return frontier_rows(self.arms, self.readings)

    @cached_property
    def history(self) -> list[HistoryEntry]:
        return history_entries(self.arms, self.readings)

    def caveat_columns(self, scenario: str, arm: str | None = None) -> CaveatColumns:
        """Return the sentences and the codes of a scenario's caveats, or of one arm's in it."""
        caveats = [each for each in self._caveats if each.applies_to(scenario, arm)]
        return {"caveats": [c.text for c in caveats], "caveat_codes": [c.code for c in caveats]}

    @cached_property
    def _capacities(self) -> dict[Arm, Capacity]:
        return {
            arm: capacity
            for peers in by_scenario(self.arms).values()
            for arm, capacity in capacities(peers, self._goal_of(peers[0]), self.readings).items()
        }

    @cached_property
    def ranking(self) -> list[RankedArm]:
        """Return each configuration's rank and its reason, by scenario and with the best first."""
        return rank_arms(self.study, self._capacities, self._goal_of, self.readings)

    @cached_property
    def _caveats(self) -> list[Caveat]:
        return caveats_of(self.study, self.arms, self._capacities, self.readings)

    def _goal_of(self, arm: Arm) -> Goal:
        """Return the SLO and other goals by which an arm is judged.

        The arm's own settings override the study's, and the caller's choices override both.
        """
        arm_settings = arm.example.settings if arm.example.origin == "measured" else {}
        return Goal.from_settings({**self.study.settings, **arm_settings, **self._chosen})
