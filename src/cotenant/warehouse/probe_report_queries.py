"""Probes for a report, read from the views."""

from collections.abc import Sequence
from uuid import UUID

from cotenant.warehouse.reading import Reader, Row, can_read, rows_of

# A cleared job runs only its failed probes again.
_OF_JOB = """
    SELECT * FROM (
        SELECT DISTINCT ON (probe) * FROM results.probes WHERE job_id = %s
        ORDER BY probe, attempt DESC) latest
    ORDER BY started_at, probe"""
# Of every attempt, since a resumed run keeps the points of its earlier ones.
_BESIDE = """
    SELECT p.*, r.arm, r.round FROM results.probes p JOIN results.runs r USING (run_id)
    WHERE run_id = ANY (%s) ORDER BY p.started_at, p.probe"""
# The site counts too, since two clusters may each have a node of one name.
_NEAREST = """
    WITH spans AS (
        SELECT site, node, min(started_at) AS first, max(coalesce(ended_at, now())) AS last
        FROM results.runs WHERE run_id = ANY (%s) AND origin = 'measured' GROUP BY site, node),
    candidates AS (
        SELECT p.*, s.node, extract(epoch FROM CASE
            WHEN p.started_at < s.first THEN p.started_at - s.first
            WHEN p.started_at > s.last THEN p.started_at - s.last
            ELSE interval '0' END)::double precision AS after_runs_s
        FROM spans s JOIN results.probes p ON p.site = s.site AND s.node = ANY (p.nodes)
        WHERE p.job_id IS NOT NULL AND p.status <> 'running' AND EXISTS (
            SELECT FROM results.probe_values v WHERE v.probe_id = p.probe_id AND v.node = s.node))
    SELECT DISTINCT ON (site, node, probe) * FROM candidates
    ORDER BY site, node, probe, abs(after_runs_s), started_at DESC"""
_STRETCHES = """
    SELECT pod, node, metric, unit, labels, max(taken_at) AS taken_at, count(*) AS samples,
        avg(value::numeric)::double precision AS mean, min(value) AS lowest, max(value) AS highest
    FROM results.probe_values JOIN (
        SELECT pod, max(section) AS sections FROM results.probe_sections WHERE probe_id = %s
        GROUP BY pod) counted USING (pod)
    WHERE probe_id = %s
    GROUP BY pod, node, metric, unit, labels, (section - 1) * %s::bigint / sections
    ORDER BY pod, min(ARRAY[section, position])"""
_KEYS = {
    "pods": "pod",
    "sections": "pod, section",
    "values": "pod, section, position",
}


def probes_of_job(connection: Reader, job_id: UUID) -> list[Row]:
    return rows_of(connection, _OF_JOB, job_id)


def probes_beside(connection: Reader, run_ids: Sequence[UUID]) -> list[Row]:
    return rows_of(connection, _BESIDE, list(run_ids)) if can_read(connection, "probes") else []


def nearest_probes(connection: Reader, run_ids: Sequence[UUID]) -> list[Row]:
    """Of each kind, the one with values from the runs' node that is nearest to them in time."""
    return rows_of(connection, _NEAREST, list(run_ids)) if can_read(connection, "probes") else []


def stretches(connection: Reader, probe_id: UUID, most: int) -> list[Row]:
    """Each series, with neighbouring samples joined until it has at most `most` points."""
    return rows_of(connection, _STRETCHES, probe_id, probe_id, most)


def rows_under(connection: Reader, view: str, probe_ids: Sequence[UUID]) -> list[Row]:
    order = _KEYS[view]
    query = f"SELECT * FROM results.probe_{view} WHERE probe_id = ANY (%s) ORDER BY probe, {order}"
    return rows_of(connection, query, list(probe_ids)) if probe_ids else []
