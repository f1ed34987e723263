"""What the janitor needs to know: the rows that are still open, and where runs have been."""

from typing import NamedTuple
from uuid import UUID

from sqlalchemy import Engine, Text, exists, literal, select

from cotenant.config.identity import STUDY_DAG_ID
from cotenant.warehouse.tables import (
    imports,
    node_jobs,
    probe_pods,
    probes,
    runs,
    simulations,
    studies,
)


class OpenRun(NamedTuple):
    run_id: UUID
    attempt: int
    site: str
    dag_id: str
    dag_run_id: str


class Unfinished:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def runs(self) -> list[OpenRun]:
        query = select(*(runs.c[name] for name in OpenRun._fields)).filter_by(status="running")
        with self._engine.connect() as connection:
            return [OpenRun(*row) for row in connection.execute(query)]

    def jobs(self) -> list[OpenRun]:
        columns = (node_jobs.c[name] for name in ("job_id", *OpenRun._fields[1:]))
        with self._engine.connect() as connection:
            found = connection.execute(select(*columns).filter_by(status="running"))
            return [OpenRun(*row) for row in found]

    def studies(self) -> list[tuple[UUID, str]]:
        query = select(studies.c.study_id, studies.c.dag_run_id).filter_by(status="running")
        with self._engine.connect() as connection:
            return [(row[0], row[1]) for row in connection.execute(query)]

    def study_sites(self) -> list[str]:
        """Return the sites of the studies that have no run, and so are missing from `sites`."""
        site, has_run = studies.c.settings["site"].astext, runs.c.study_id == studies.c.study_id
        query = select(site).where(site.is_not(None), ~exists().where(has_run)).distinct()
        with self._engine.connect() as connection:
            return list(connection.scalars(query))

    def simulations(self) -> list[tuple[UUID, str, str]]:
        query = select(simulations.c.simulation_id, simulations.c.dag_id, simulations.c.dag_run_id)
        with self._engine.connect() as connection:
            found = connection.execute(query.filter_by(status="running"))
            return [(row[0], row[1], row[2]) for row in found]

    def sites(self) -> list[tuple[str, str]]:
        """With their nodes. A run has its row before it makes or changes anything.

        A run that came in a bundle was on someone else's cluster, whatever its site is called.
        """
        from_elsewhere = exists().where(imports.c.subject_id.in_([runs.c.run_id, runs.c.study_id]))
        query = select(runs.c.site, runs.c.node).filter_by(origin="measured").distinct()
        # Only while their job is open: the site may later lose its right to those nodes.
        probed = (
            select(probes.c.site, probe_pods.c.node)
            .select_from(probe_pods.join(probes).join(node_jobs))
            .where(node_jobs.c.status == "running", probe_pods.c.node.is_not(None))
        )
        of_jobs = select(node_jobs.c.site, node_jobs.c.node)
        every = query.where(~from_elsewhere).union(of_jobs, probed)
        with self._engine.connect() as connection:
            return sorted((row[0], row[1]) for row in connection.execute(every))

    def dag_run_of(self, run_id: str) -> tuple[str, str] | None:
        """Return the DAG and the DAG run of a run, a node job or a study, if it is ours."""
        query = select(runs.c.dag_id, runs.c.dag_run_id).where(runs.c.run_id.cast(Text) == run_id)
        of_jobs = select(node_jobs.c.dag_id, node_jobs.c.dag_run_id)
        of_studies = select(literal(STUDY_DAG_ID), studies.c.dag_run_id)
        every = query.union(
            of_jobs.where(node_jobs.c.job_id.cast(Text) == run_id),
            of_studies.where(studies.c.study_id.cast(Text) == run_id),
        )
        with self._engine.connect() as connection:
            row = connection.execute(every).first()
        return (row[0], row[1]) if row else None
