"""Everything that follows from a study's stored results, as the rows of its views."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from cotenant.analysis.decision.arms import Arm, group_arms
from cotenant.analysis.decision.audit import audit_points
from cotenant.analysis.decision.baselines import baseline_names
from cotenant.analysis.decision.facts import Study
from cotenant.analysis.decision.frontier import frontier_rows
from cotenant.analysis.decision.history import history_entries
from cotenant.analysis.decision.readings import Readings, estimate_rows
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
        self.readings = Readings(audit_points(self.arms, bool(study.settings.get("max_tenants"))))

    @cached_property
    def audit(self) -> Rows:
        return [
            {"point_id": point_id, "flag": flag, "reason": reason, "bars": list(bars)}
            for point_id, flags in self.readings.audit.items()
            for flag, reason, bars in flags
        ]

    @cached_property
    def estimates(self) -> Rows:
        return estimate_rows(self.arms, self.readings)

    @cached_property
    def comparisons(self) -> Rows:
        return comparison_rows(self.arms, self.baselines, self.readings, self.study.margin_pct)

    @cached_property
    def standings(self) -> Rows:
        return standing_rows(self.study, self.arms, self._goal_of, self.readings)

    @cached_property
    def frontier(self) -> Rows:
        return frontier_rows(self.arms, self.readings)

    @cached_property
    def history(self) -> Rows:
        return history_entries(self.arms, self.readings)

    def _goal_of(self, arm: Arm) -> Goal:
        own = arm.example.settings if arm.example.origin == "measured" else {}
        return Goal.among({**self.study.settings, **own, **self._chosen})
