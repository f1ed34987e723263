"""Everything that follows from a study's stored results, as the rows of its views."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from cotenant.analysis.decision.advice import Advice, advise
from cotenant.analysis.decision.arms import Arm, by_scenario, group_arms
from cotenant.analysis.decision.audit import audit_points
from cotenant.analysis.decision.baselines import baseline_names
from cotenant.analysis.decision.capacity import Capacity, capacities
from cotenant.analysis.decision.caveats import Caveat, caveats_of
from cotenant.analysis.decision.facts import Study
from cotenant.analysis.decision.frontier import frontier_rows
from cotenant.analysis.decision.history import history_entries
from cotenant.analysis.decision.readings import Readings, estimate_rows
from cotenant.analysis.decision.slo import point_attainment
from cotenant.analysis.decision.standings import standing_rows
from cotenant.analysis.decision.verdicts import comparison_rows
from cotenant.spec.goal import Goal

Rows = list[dict[str, Any]]


class Judgement:
    """By the study's own goal and baselines, unless others, or parts of a goal, are given."""

    def __init__(
        self, study: Study, goal: Mapping[str, Any] | None = None, baselines: Sequence[str] = ()
    ) -> None:
        self.study = study
        self._chosen = dict(goal or {})
        self.goal = Goal.among({**study.settings, **self._chosen})
        self.baselines = list(baselines) or baseline_names(study)
        self.arms = group_arms(study)
        self.readings = Readings(audit_points(self.arms, study))

    @cached_property
    def audit(self) -> Rows:
        return [
            {"point_id": point_id, "flag": flag, "reason": reason, "bars": list(bars)}
            for point_id, flags in self.readings.audit.items()
            for flag, reason, bars in flags
        ]

    @cached_property
    def slo_verdicts(self) -> Rows:
        """Whether each point met the SLO with which it ran, so that the views agree with this."""
        return [
            {"point_id": point.point_id, "met": point_attainment(point, goal, self.readings).met}
            for run in self.study.runs
            if (goal := Goal.among(run.settings)).has_slo
            for point in run.points
        ]

    @cached_property
    def estimates(self) -> Rows:
        return estimate_rows(self.arms, self.readings)

    @cached_property
    def comparisons(self) -> Rows:
        return comparison_rows(self.arms, self.baselines, self.readings, self.study.margin_pct)

    @cached_property
    def standings(self) -> Rows:
        """Return each arm's standing, with its scenario's headline and its own caveats."""
        headlines = {each.scenario: each.headline for each in self.advice}
        return [
            row
            | {"headline": headlines[row["scenario"]]}
            | self.caveat_columns(row["scenario"], row["arm"])
            for row in self._places
        ]

    @cached_property
    def advice(self) -> list[Advice]:
        return advise(self.study, self.arms, self._places, self._goal_of)

    @cached_property
    def recommendations(self) -> Rows:
        return [
            each._asdict() | {"models": self.study.models} | self.caveat_columns(each.scenario)
            for each in self.advice
        ]

    @cached_property
    def caveats(self) -> Rows:
        return [
            {"position": position} | each._asdict() | {"arms": list(each.arms)}
            for position, each in enumerate(self._caveats, start=1)
        ]

    @cached_property
    def frontier(self) -> Rows:
        return frontier_rows(self.arms, self.readings)

    @cached_property
    def history(self) -> Rows:
        return history_entries(self.arms, self.readings)

    def caveat_columns(self, scenario: str, arm: str | None = None) -> dict[str, list[str]]:
        """Return the sentences and the codes of a scenario's caveats, or of one arm's in it."""
        own = [each for each in self._caveats if each.applies_to(scenario, arm)]
        return {"caveats": [c.text for c in own], "caveat_codes": [c.code for c in own]}

    @cached_property
    def _capacities(self) -> dict[Arm, Capacity]:
        return {
            arm: capacity
            for peers in by_scenario(self.arms).values()
            for arm, capacity in capacities(peers, self._goal_of(peers[0]), self.readings).items()
        }

    @cached_property
    def _places(self) -> Rows:
        return standing_rows(self.study, self._capacities, self._goal_of, self.readings)

    @cached_property
    def _caveats(self) -> list[Caveat]:
        return caveats_of(self.study, self.arms, self._capacities, self.readings)

    def _goal_of(self, arm: Arm) -> Goal:
        own = arm.example.settings if arm.example.origin == "measured" else {}
        return Goal.among({**self.study.settings, **own, **self._chosen})
