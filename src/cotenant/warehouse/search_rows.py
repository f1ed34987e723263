"""What a rate search knows so far, from its run's points."""

from uuid import UUID

from sqlalchemy import Engine, func, select, tuple_, update

from cotenant.spec.levels import Level
from cotenant.spec.plan import RunPlan
from cotenant.warehouse.connection import through_a_cut
from cotenant.warehouse.runs import RunRow, require_current
from cotenant.warehouse.tables import points, runs


class SearchRows:
    def __init__(self, engine: Engine, plan: RunPlan, run_id: UUID, attempt: int) -> None:
        self._engine, self._plan = engine, plan
        self._run_id, self._attempt = run_id, attempt
        self._current = (points.c.run_id == run_id) & ~points.c.superseded

    @through_a_cut
    def resume(self) -> None:
        """Sets aside earlier attempts' unsound points, to whose rates it may never come back."""
        sound = [level[:2] for level in RunRow(self._engine, self._run_id).sound_levels()]
        unsound = tuple_(points.c.trial, points.c.load).not_in(sound)
        earlier = update(points).where(self._current, points.c.attempt != self._attempt, unsound)
        with self._engine.begin() as connection:
            require_current(connection, self._run_id, self._attempt)
            connection.execute(earlier.values(superseded=True))
        self._plan_for(self._plan.most_levels)

    @through_a_cut
    def met(self) -> dict[Level, bool]:
        """Whether each level was shown to meet the SLO, on every device."""
        level = (points.c.trial, points.c.load, points.c.arrival)
        shown = func.bool_and(points.c.slo_met.is_(True))
        with self._engine.connect() as connection:
            rows = connection.execute(select(*level, shown).where(self._current).group_by(*level))
            return {Level(trial, load, arrival): met for trial, load, arrival, met in rows}

    @through_a_cut
    def conclude(self) -> None:
        """Until now the run has planned for as many points as a search can take."""
        self._plan_for(len(self.met()))

    def _plan_for(self, levels: int) -> None:
        planned = update(runs).filter_by(run_id=self._run_id)
        with self._engine.begin() as connection:
            require_current(connection, self._run_id, self._attempt)
            connection.execute(planned.values(planned_points=levels * self._plan.params.gpus))
