"""Keeps the derived tables in step with the stored points.

Reads the history of each series, and judges it afresh.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from uuid import UUID

from sqlalchemy import Connection, Engine, Table, delete, func, insert, select

from cotenant.study.store.history import (
    judged_history,
)
from cotenant.warehouse import tables as derived
from cotenant.warehouse.bulk import copy_rows, driver_connection
from cotenant.warehouse.connection import Lock, retry_on_disconnect
from cotenant.warehouse.tables import runs

logger = logging.getLogger(__name__)
# Raise it when a rule changes: the next migration then judges every stored result again.
RULES = 2
_OF_A_STUDY = (derived.estimates, derived.comparisons, derived.standings, derived.frontier)
_OF_ANY = (derived.audit, derived.slo_verdicts, derived.recommendations, derived.caveats)
_SUBJECT = func.coalesce(runs.c.study_id, runs.c.run_id)


@retry_on_disconnect
def judge(engine: Engine, study_or_run: UUID) -> None:
    """A study, a lone run, or the study of a run. Safe to repeat."""
    # SciPy is slow to import, and DAGs are parsed before every task.
    from cotenant.power.store.tenant_energy import split_energy
    from cotenant.study.store.facts import read_study
    from cotenant.study.verdict.judgement import Judgement

    with engine.begin() as connection:
        # One for all, since the history of a series runs through many studies.
        Lock.JUDGING.hold(connection)
        own = connection.scalar(select(_SUBJECT).where(runs.c.run_id == study_or_run))
        subject = own or study_or_run
        found = Judgement(read_study(driver_connection(connection), subject))
        if subject not in {run.run_id for run in found.study.runs}:
            for table in _OF_A_STUDY:
                _replace(connection, table, getattr(found, table.name), study_id=subject)
        for table in _OF_ANY:
            _replace(connection, table, getattr(found, table.name), subject_id=subject)
        earlier = select(derived.history.c.series).filter_by(subject_id=subject).distinct()
        touched = {*connection.scalars(earlier), *(row["series"] for row in found.history)}
        _replace(connection, derived.history, found.history, subject_id=subject)
        _judge_history(connection, touched)
        connection.execute(delete(derived.judged).filter_by(subject_id=subject))
        connection.execute(insert(derived.judged).values(subject_id=subject, rules=RULES))
    split_energy(engine, subject)


def judge_outdated(engine: Engine) -> None:
    """Those that were stored before these rules, the oldest first."""
    current = select(derived.judged.c.subject_id).filter_by(rules=RULES)
    query = select(_SUBJECT).where(_SUBJECT.not_in(current)).group_by(_SUBJECT)
    with engine.connect() as connection:
        subjects = connection.scalars(query.order_by(func.min(runs.c.started_at))).all()
    for subject in subjects:
        try:
            judge(engine, subject)
        except Exception:  # One odd result must not keep the warehouse from opening.
            logger.exception("%s could not be judged, and lacks its comparisons", subject)


def _judge_history(connection: Connection, series: Collection[str]) -> None:

    judged = judged_history(driver_connection(connection), series)
    connection.execute(delete(derived.history).where(derived.history.c.series.in_(series)))
    _copy(connection, derived.history, [row | {"subject_id": row["occasion"]} for row in judged])


def _replace(
    connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]], **key: UUID
) -> None:
    connection.execute(delete(table).filter_by(**key))
    _copy(connection, table, [{**row, **key} for row in rows])


def _copy(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    copy_rows(connection, table, ([row.get(each.name) for each in table.columns] for row in rows))
