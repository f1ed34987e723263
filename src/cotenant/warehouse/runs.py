"""The row of a run, and of each attempt at it. Its status follows from what is stored."""

from collections import Counter
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from sqlalchemy import ColumnElement, Connection, Engine, and_, func, literal, select, update
from sqlalchemy.dialects.postgresql import JSONB, insert

from cotenant.analysis.validity import OVERLOAD_FLAGS
from cotenant.errors import CotenantError
from cotenant.spec.faults import FaultCase
from cotenant.spec.levels import Level
from cotenant.spec.plan import RunPlan
from cotenant.spec.serving import prefix_caching
from cotenant.warehouse.connection import through_a_cut
from cotenant.warehouse.fault_tables import fault_trials
from cotenant.warehouse.tables import attempts, points, runs, study_slots


class RunRow:
    def __init__(self, engine: Engine, run_id: UUID) -> None:
        self._engine, self._run_id = engine, run_id
        self._this_run = runs.c.run_id == run_id

    def open_attempt(
        self, plan: RunPlan, dag_id: str, dag_run_id: str, fingerprints: Mapping[str, str]
    ) -> int:
        running = {"status": "running", "failure": None, "ended_at": None}
        described = describe_run(plan)
        with self._engine.begin() as connection:
            self._require_same_setup(connection, described["settings"], fingerprints)
            slot = connection.execute(
                select(study_slots.c.study_id, study_slots.c.round, study_slots.c.arm).filter_by(
                    dag_id=dag_id, dag_run_id=dag_run_id
                )
            ).first()
            place = slot._asdict() if slot else {"arm": plan.mode.name}
            number: int = connection.execute(
                insert(runs)
                .values(run_id=self._run_id, dag_id=dag_id, dag_run_id=dag_run_id, attempt=1)
                .values(place | described | running)
                .on_conflict_do_update(
                    index_elements=["run_id"], set_={"attempt": runs.c.attempt + 1, **running}
                )
                .returning(runs.c.attempt)
            ).scalar_one()
            abandoned = func.coalesce(attempts.c.failure, "it was cleared before it had ended")
            connection.execute(
                update(attempts)
                .where(self._is(number - 1), attempts.c.ended_at.is_(None))
                .values(failure=abandoned, ended_at=func.now())
            )
            # Kept, since an attempt with nothing left to measure will not observe them all.
            known = connection.scalar(select(attempts.c.versions).where(self._is(number - 1)))
            connection.execute(
                insert(attempts).values(
                    run_id=self._run_id,
                    attempt=number,
                    versions=known or {},
                    fingerprints=fingerprints,
                )
            )
        return number

    def live_attempt(self) -> int | None:
        """The number of the attempt that has been opened and not yet closed."""
        with self._engine.connect() as connection:
            live = select(runs.c.attempt).where(self._this_run, runs.c.status == "running")
            number: int | None = connection.scalar(live)
        return number

    def outcome(self) -> tuple[str, str | None] | None:
        with self._engine.connect() as connection:
            row = connection.execute(
                select(runs.c.status, runs.c.failure).where(self._this_run)
            ).first()
        return (row.status, row.failure) if row else None

    def add_versions(self, attempt: int, versions: Mapping[str, str | None]) -> dict[str, Any]:
        """Returns all that are known by now."""
        merged = attempts.c.versions.concat(literal(dict(versions), JSONB))
        change = update(attempts).where(self._is(attempt)).values(versions=merged)
        with self._engine.begin() as connection:
            return dict(connection.execute(change.returning(attempts.c.versions)).scalar_one())

    def set_deviations(self, deviations: list[str]) -> None:
        with self._engine.begin() as connection:
            connection.execute(update(runs).where(self._this_run).values(deviations=deviations))

    def note_load_node(self, attempt: int, node: str, **clock: float) -> None:
        with self._engine.begin() as connection:
            connection.execute(
                update(attempts).where(self._is(attempt)).values(load_node=node, **clock)
            )

    def note_failure(self, attempt: int, cause: str) -> None:
        """Keeps the first cause: later ones tend to be its effects."""
        first = func.coalesce(attempts.c.failure, cause.replace("\0", ""))
        still_open = update(attempts).where(self._is(attempt), attempts.c.ended_at.is_(None))
        with self._engine.begin() as connection:
            connection.execute(still_open.values(failure=first))

    def sound_levels(self) -> set[Level]:
        """Those with a valid, verified point on every device, which need no measuring again."""
        with self._engine.connect() as connection:
            devices = connection.scalar(select(runs.c.gpus).where(self._this_run)) or 1
            judged = self._judge_points(connection)
        sound = Counter(level for level, problem in judged if not problem)
        return {level for level, count in sound.items() if count == devices}

    @through_a_cut
    def close(self, attempt: int, why_unfinished: str | None = None) -> None:
        """Does nothing to an attempt that has ended."""
        with self._engine.begin() as connection:
            lock = select(runs.c.run_id).where(self._this_run).with_for_update(key_share=True)
            connection.execute(lock)
            still_open = select(attempts).where(self._is(attempt), attempts.c.ended_at.is_(None))
            if not (own := connection.execute(still_open).first()):
                return
            problems = self._problems(connection, own.verified)
            if problems and why_unfinished:
                problems.insert(0, why_unfinished)
            failure = own.failure or "; ".join(problems) or None
            ending = {"failure": failure, "ended_at": func.now()}
            connection.execute(update(attempts).where(self._is(attempt)).values(ending))
            connection.execute(
                update(runs)
                .where(self._this_run, runs.c.attempt == attempt)
                .values(status="failed" if failure else "succeeded", **ending)
            )

    def _problems(self, connection: Connection, verified: bool) -> list[str]:
        run = connection.execute(select(runs).where(self._this_run)).one()
        judged = self._judge_points(connection)
        problems = [f"{level.phase}: {problem}" for level, problem in judged if problem]
        if len(judged) < run.planned_points:
            problems.insert(0, f"only {len(judged)} of {run.planned_points} points were measured")
        elif not verified and not problems:
            problems.append(_NOT_PROVEN)
        tried = connection.execute(
            select(fault_trials)
            .filter_by(run_id=self._run_id, superseded=False)
            .where(fault_trials.c.verdict != "not_applicable")
        ).all()
        if len(tried) < run.planned_fault_trials:
            problems.append(f"only {len(tried)} of {run.planned_fault_trials} fault trials ran")
        return problems + sorted(
            f"{FaultCase(each.victim, each.fault, each.trial).name} is inconclusive: {each.reason}"
            for each in tried
            if each.verdict == "inconclusive"
        )

    def _is(self, attempt: int) -> ColumnElement[bool]:
        return and_(attempts.c.run_id == self._run_id, attempts.c.attempt == attempt)

    def _judge_points(self, connection: Connection) -> list[tuple[Level, str]]:
        """What is wrong with each point; empty if nothing is."""
        rows = connection.execute(
            select(points, attempts.c.verified)
            .join_from(points, attempts)
            .where(points.c.run_id == self._run_id, ~points.c.superseded)
            .order_by(points.c.trial, points.c.load)
        )
        return [
            (
                Level(row.trial, row.load, row.arrival),
                _flaws(row.arrival, row.flags) or ("" if row.verified else _NOT_PROVEN),
            )
            for row in rows
        ]

    def _require_same_setup(
        self, connection: Connection, settings: object, fingerprints: Mapping[str, str]
    ) -> None:
        earlier = connection.execute(
            select(runs.c.settings, attempts.c.fingerprints)
            .join_from(runs, attempts)
            .where(self._this_run)
            .limit(1)
        ).first()
        if earlier is None:
            return
        changed = [
            name for name, sha in fingerprints.items() if earlier.fingerprints.get(name) != sha
        ]
        if changed or earlier.settings != settings:
            raise CotenantError(
                f"This run began with other {', '.join(changed) or 'settings'}, and its points "
                "must all come from one setup. Trigger a new run instead of clearing this one."
            )


def require_current(connection: Connection, run_id: UUID, attempt: int) -> None:
    """Also locks the run, so that two deliveries of one result cannot both get in."""
    live = select(runs.c.attempt).filter_by(run_id=run_id, status="running")
    if connection.scalar(live.with_for_update(key_share=True)) != attempt:
        raise CotenantError(f"Attempt {attempt} has ended, and takes no more results")


_NOT_PROVEN = "the mode was not proven to be in force"


def _flaws(arrival: str, flags: Mapping[str, str]) -> str:
    results = () if arrival == "closed" else OVERLOAD_FLAGS
    return "; ".join(reason for flag, reason in flags.items() if flag not in results)


def describe_run(plan: RunPlan) -> dict[str, object]:
    workloads = [each.workload for each in plan.by_workload]
    revisions = [each.revision for each in workloads]
    return {
        "mode": plan.mode.name,
        "origin": "measured",
        "device_kind": plan.site.device.kind,
        "site": plan.site.name,
        "node": plan.site.node,
        "device": ",".join(each.name for each in plan.devices),
        "gpus": plan.params.gpus if plan.on_gpu else None,
        "execution": plan.params.execution if plan.on_gpu else None,
        "model": ",".join(each.name for each in workloads),
        "model_revision": ",".join(each or "" for each in revisions) if any(revisions) else None,
        "engine": plan.engine.name,
        "prefix_caching": prefix_caching(plan.engine, plan.suite),
        "load_shares_device": plan.site.load_shares_device,
        "tenants": plan.params.tenants,
        "usable_cores": plan.usable_cores,
        "planned_points": plan.most_levels * plan.params.gpus,
        "planned_fault_trials": len(plan.fault_cases),
        "settings": plan.settings,
    }
