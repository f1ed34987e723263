"""The state of a search for the most tenants, which is all in the warehouse."""

from dataclasses import dataclass
from uuid import UUID

from sqlalchemy import Engine, func, select, text
from sqlalchemy.dialects.postgresql import insert

from cotenant.spec.identity import bench_dag_id, study_run_id
from cotenant.spec.tenant_search import TenantSearch, Verdict
from cotenant.warehouse.tables import studies, study_slots

_VERDICTS = text("""
    SELECT tenants, verdict FROM results.tenant_steps
    WHERE (study_id, searched_arm, round) = (:study, :name, :round)
""")


@dataclass(frozen=True)
class StoredSearch:
    engine: Engine
    study_id: UUID
    name: str
    round: int
    plan: TenantSearch

    @classmethod
    def load(cls, engine: Engine, study_id: UUID, name: str, round_number: int) -> "StoredSearch":
        with engine.connect() as connection:
            stored = connection.scalar(
                select(studies.c.searches[name]).filter_by(study_id=study_id)
            )
        return cls(engine, study_id, name, round_number, TenantSearch.model_validate(stored))

    def verdicts(self) -> dict[int, Verdict]:
        """Of each count that has been chosen."""
        which = {"study": self.study_id, "name": self.name, "round": self.round}
        with self.engine.connect() as connection:
            return {row.tenants: row.verdict for row in connection.execute(_VERDICTS, which)}

    def dag_run_id(self, count: int) -> str:
        return study_run_id(self.study_id, self.plan.mode, self.plan.arms[count], self.round)

    def choose(self, count: int) -> None:
        """Gives its run a slot, by which that finds its study. Safe to repeat."""
        with self.engine.begin() as connection:
            this_study = select(studies.c.study_id).filter_by(study_id=self.study_id)
            connection.execute(this_study.with_for_update(key_share=True))
            last = select(func.max(study_slots.c.position)).filter_by(study_id=self.study_id)
            slot = insert(study_slots).values(
                study_id=self.study_id,
                position=(connection.scalar(last) or 0) + 1,
                round=self.round,
                arm=self.plan.arms[count],
                dag_id=bench_dag_id(self.plan.mode),
                dag_run_id=self.dag_run_id(count),
            )
            connection.execute(slot.on_conflict_do_nothing())
