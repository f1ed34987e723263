"""Opens and closes the row of a study."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from sqlalchemy import Engine, and_, func, select, text, update
from sqlalchemy.dialects.postgresql import insert

from cotenant.spec.tenant_search import TenantSearch
from cotenant.warehouse.tables import runs, studies, study_slots


def open_study(
    engine: Engine,
    study_id: UUID,
    dag_run_id: str,
    settings: Mapping[str, Any],
    slots: Sequence[Mapping[str, Any]],
    skipped_arms: Mapping[str, str] | None = None,
    searches: Mapping[str, TenantSearch] | None = None,
    estimated_device_s: float | None = None,
    conf: Mapping[str, Any] | None = None,
) -> None:
    searched = {name: each.model_dump(mode="json") for name, each in (searches or {}).items()}
    running = {"status": "running", "failure": None, "ended_at": None}
    with engine.begin() as connection:
        connection.execute(
            insert(studies)
            .values(study_id=study_id, dag_run_id=dag_run_id, settings=settings, **running)
            .values(skipped_arms=skipped_arms or {}, searches=searched)
            .values(estimated_device_s=estimated_device_s, conf=conf or {})
            .on_conflict_do_update(index_elements=["study_id"], set_=running)
        )
        if rows := [{"study_id": study_id, **slot} for slot in slots]:
            connection.execute(insert(study_slots).values(rows).on_conflict_do_nothing())


def close_study(engine: Engine, study_id: UUID) -> str | None:
    """Sets its status from its runs' rows, and returns why it failed, if it did."""
    same_run = and_(*(runs.c[key] == study_slots.c[key] for key in ("dag_id", "dag_run_id")))
    with engine.begin() as connection:
        slots = connection.execute(
            select(study_slots.c.arm, study_slots.c.round, runs.c.status)
            .outerjoin_from(study_slots, runs, same_run)
            .where(study_slots.c.study_id == study_id)
            .order_by(study_slots.c.position)
        ).all()
        # A search is judged as a whole: an overloaded run fails, and is an answer all the same.
        searched = set(connection.scalars(_SEARCHED_ARMS, {"study": study_id}))
        problems = [
            f"{arm} in round {number} {_WORDING[status]}"
            for arm, number, status in slots
            if status != "succeeded" and arm not in searched
        ]
        problems += [
            f"the search of {name} in round {number} is not settled"
            + (f": no verdict on {counts} tenants" if counts else "")
            for name, number, counts in connection.execute(_UNSETTLED, {"study": study_id})
        ]
        failure = "; ".join(problems)
        connection.execute(
            update(studies)
            .where(studies.c.study_id == study_id)
            .values(
                status="failed" if failure else "succeeded",
                failure=failure or None,
                ended_at=func.now(),
            )
        )
    return failure or None


_WORDING = {None: "never got the node", "running": "did not end", "failed": "failed"}
_SEARCHED_ARMS = text("SELECT arm FROM results.tenant_steps WHERE study_id = :study")
_UNSETTLED = text("""
    SELECT searched_arm, round,
           (SELECT string_agg(tenants::text, ' or ' ORDER BY tenants) FROM results.tenant_steps s
            WHERE (s.study_id, s.searched_arm, s.round) = (c.study_id, c.searched_arm, c.round)
              AND verdict = 'unknown')
    FROM results.tenant_capacities c
    WHERE study_id = :study AND NOT settled
    ORDER BY round, searched_arm
""")
