"""Stores the judgement of each study or lone run, so that the views can show it."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from uuid import UUID

from sqlalchemy import Connection, Engine, Table, delete, func, insert, select

from cotenant.power.store.tenant_energy import split_energy
from cotenant.study.store.facts import read_study
from cotenant.study.store.history import (
    judged_history,
)
from cotenant.study.verdict.judgement import Judgement
from cotenant.warehouse import tables
from cotenant.warehouse.connection import Lock, copy_rows, driver_connection, retry_on_disconnect
from cotenant.warehouse.tables import runs

logger = logging.getLogger(__name__)
# The version of the judging rules. Raise it when a rule or a stored sentence changes, and the next
# migration judges every stored result again.
RULES = 2
_STUDY_TABLES = (tables.estimates, tables.comparisons, tables.standings, tables.frontier)
_STUDY_OR_RUN_TABLES = (tables.audit, tables.slo_verdicts, tables.recommendations, tables.caveats)
_SUBJECT = func.coalesce(runs.c.study_id, runs.c.run_id)


@retry_on_disconnect
def judge(engine: Engine, study_or_run: UUID) -> None:
    """Judge a study, a lone run or the study of a run, and replace its stored judgement.

    It also splits each GPU's energy among its tenants. It is safe to repeat.
    """
    with engine.begin() as connection:
        # There is one lock for all studies, since the history of a series spans many.
        Lock.JUDGING.hold(connection)
        subject_of_run = connection.scalar(select(_SUBJECT).where(runs.c.run_id == study_or_run))
        subject = subject_of_run or study_or_run
        judgement = Judgement(read_study(driver_connection(connection), subject))
        if subject not in {run.run_id for run in judgement.study.runs}:
            for table in _STUDY_TABLES:
                _replace(connection, table, getattr(judgement, table.name), study_id=subject)
        for table in _STUDY_OR_RUN_TABLES:
            _replace(connection, table, getattr(judgement, table.name), subject_id=subject)
        earlier = select(tables.history.c.series).filter_by(subject_id=subject).distinct()
        touched = {*connection.scalars(earlier), *(row["series"] for row in judgement.history)}
        _replace(connection, tables.history, judgement.history, subject_id=subject)
        _judge_history(connection, touched)
        connection.execute(delete(tables.judged).filter_by(subject_id=subject))
        connection.execute(insert(tables.judged).values(subject_id=subject, rules=RULES))
    split_energy(engine, subject)


def judge_outdated(engine: Engine) -> None:
    """Judge again all that was last judged by older rules, or never, the oldest first."""
    current = select(tables.judged.c.subject_id).filter_by(rules=RULES)
    query = select(_SUBJECT).where(_SUBJECT.not_in(current)).group_by(_SUBJECT)
    with engine.connect() as connection:
        subjects = connection.scalars(query.order_by(func.min(runs.c.started_at))).all()
    for subject in subjects:
        try:
            judge(engine, subject)
        except Exception:  # One bad result must not keep the warehouse from opening.
            logger.exception("%s could not be judged, and lacks its comparisons", subject)


def _judge_history(connection: Connection, series: Collection[str]) -> None:
    """Judge these series again, and replace their stored history."""
    judged = judged_history(driver_connection(connection), series)
    connection.execute(delete(tables.history).where(tables.history.c.series.in_(series)))
    _copy(connection, tables.history, [row | {"subject_id": row["occasion"]} for row in judged])


def _replace(
    connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]], **key: UUID
) -> None:
    """Replace the rows of a table that have the key."""
    connection.execute(delete(table).filter_by(**key))
    _copy(connection, table, [{**row, **key} for row in rows])


def _copy(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    copy_rows(connection, table, ([row.get(each.name) for each in table.columns] for row in rows))
