"""Reads the studies and lone runs on which a fleet's size may rest."""

from collections.abc import Collection, Sequence
from uuid import UUID

from cotenant.analysis.decision.facts import Study
from cotenant.analysis.decision.judgement import Judgement
from cotenant.planning.sizing.ways import Source
from cotenant.spec.validation import canonical
from cotenant.warehouse.facts import credit_of, read_study
from cotenant.warehouse.reading import Reader, rows_of

LATEST_PER_MODEL = 10
_LATEST_STUDIES = """
    SELECT id FROM (
        SELECT coalesce(study_id, run_id) AS id, max(started_at) AS at,
               row_number() OVER (
                   PARTITION BY model, settings ->> 'arrival', bool_or(status = 'succeeded')
                   ORDER BY max(started_at) DESC) AS age
        FROM results.runs
        WHERE origin = 'measured' AND stored_points > 0 AND (%s::text IS NULL OR site = %s)
          AND (%s OR replace(lower(model), '-', '_') = ANY (%s))
        GROUP BY 1, model, settings ->> 'arrival') found
    WHERE age <= %s GROUP BY id ORDER BY max(at) DESC
"""


def latest_measured(connection: Reader, models: Collection[str], site: str | None) -> list[UUID]:
    """Of these models, where an empty name is any. If they have none, of the others."""
    names = [canonical(model) for model in models]
    for takes_any in ("" in names, True):
        if rows := rows_of(
            connection, _LATEST_STUDIES, site, site, takes_any, names, LATEST_PER_MODEL
        ):
            return [row["id"] for row in rows]
    return []


def read_sources(connection: Reader, ids: Sequence[UUID], site: str | None) -> list[Source]:
    sources = []
    for subject_id in ids:
        study = read_study(connection, subject_id)
        runs = [run for run in study.runs if site in (None, run.settings.get("site"))]
        credit = credit_of(connection, subject_id)
        sources.append(Source(Judgement(Study(study.settings, runs)), credit))
    return sources
