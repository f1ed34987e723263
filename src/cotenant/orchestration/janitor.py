"""Finishes what crashes have left: on the nodes, and in the warehouse."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

from sqlalchemy import Engine

from cotenant.benchmark.store.runs import RunRow
from cotenant.common.errors import CotenantError, InputError, describe_failure
from cotenant.config.catalogue import Catalogue
from cotenant.config.identity import STUDY_DAG_ID
from cotenant.config.site import Site
from cotenant.jobs.interruptions import latest_ending
from cotenant.jobs.store import JobRow
from cotenant.jobs.teardown import Tidied, tidy_node
from cotenant.jobs.unfinished import OpenRun, Unfinished
from cotenant.kube.client import Cluster, UnreachableError
from cotenant.kube.node.autoscalers import kept_nodes, may_patch_node, release_node
from cotenant.planning.store.simulations import SimulationRow
from cotenant.study.store.judging import judge
from cotenant.study.store.studies import close_study, runs_of_study

logger = logging.getLogger(__name__)
_NO_TEARDOWN = "it ended without its teardown, and the janitor closed it"
# For the marks against autoscalers that were set by another installation, which may be gone.
_UNKNOWN_HOLDER_LIMIT = timedelta(days=7)


@dataclass(frozen=True)
class Janitor:
    catalogue: Catalogue
    warehouse: Engine
    connect: Callable[[Site], Cluster]
    # Whether Airflow has that run of that DAG queued or running.
    is_active: Callable[[str, str], bool]

    def run(self) -> None:
        """One site's trouble does not hold up the others."""
        unfinished, problems = Unfinished(self.warehouse), []
        # Before any lease is read: a run that starts later is not among these.
        runs, jobs, results = unfinished.runs(), unfinished.jobs(), list[Tidied]()
        for site in self._sites(unfinished.sites()):
            try:
                results.append(self._tidy(site, unfinished))
            except Exception as error:
                logger.exception("Could not look after %s", site.name)
                is_needed = any(row.site == site.name for row in (*runs, *jobs))
                if is_needed or not isinstance(error, UnreachableError):
                    problems.append(f"{site.name}: {describe_failure(error)}")
        for row in self._dead(runs, results):
            ending = latest_ending(self.warehouse, row.run_id)
            RunRow(self.warehouse, row.run_id).close(row.attempt, _NO_TEARDOWN, ending)
            judge(self.warehouse, row.run_id)
            logger.warning("Closed the run %s (%s)", row.run_id, row.dag_run_id)
        for row in self._dead(jobs, results):
            ending = latest_ending(self.warehouse, row.run_id)
            JobRow(self.warehouse, row.run_id).close(row.attempt, [_NO_TEARDOWN], ending)
            logger.warning("Closed the job %s (%s)", row.run_id, row.dag_run_id)
        self._lift_dead_marks(unfinished)
        self._close_studies_and_sweeps(unfinished)
        if problems:
            raise CotenantError(f"Not every site could be cleared: {'; '.join(problems)}")

    def _close_studies_and_sweeps(self, unfinished: Unfinished) -> None:
        for study_id, dag_run_id in unfinished.studies():
            runs = runs_of_study(self.warehouse, study_id)
            dag_runs = [(run.dag_id, run.dag_run_id) for run in runs if run.status != "succeeded"]
            if not any(self.is_active(*each) for each in [(STUDY_DAG_ID, dag_run_id), *dag_runs]):
                close_study(self.warehouse, study_id)
                judge(self.warehouse, study_id)
                logger.warning("Closed the study %s, whose DAG run has ended", study_id)
        for simulation_id, dag_id, dag_run_id in unfinished.simulations():
            if not self.is_active(dag_id, dag_run_id):
                stopped = latest_ending(self.warehouse, simulation_id).stopped
                SimulationRow(self.warehouse, simulation_id).close(stopped)
                logger.warning("Closed the simulation %s, whose DAG run has ended", simulation_id)

    def _lift_dead_marks(self, unfinished: Unfinished) -> None:
        """Let autoscalers have the nodes that only dead studies and runs still keep.

        A study may die before any run has recorded its node, so each site's whole cluster is read.
        """
        used = unfinished.sites()
        for name in sorted({*(site for site, _ in used), *unfinished.study_sites()}):
            with _logging_failure(f"the site {name}"):
                if not may_patch_node(site := self.catalogue.get(Site, name)):
                    continue
                cluster = self.connect(site)
                for node in kept_nodes(cluster):
                    is_done = partial(self._is_done, unfinished, (name, node) in used)
                    with _logging_failure(node):
                        if release_node(cluster, node, is_done):
                            logger.warning("Lifted dead work's marks against autoscalers: %s", node)

    def _is_done(self, unfinished: Unfinished, is_ours: bool, holder: str, since: datetime) -> bool:
        if unfinished.dag_run_of(holder):
            return self._is_over(unfinished, holder)
        return is_ours and datetime.now(UTC) - since > _UNKNOWN_HOLDER_LIMIT

    def _is_over(self, unfinished: Unfinished, holder: str) -> bool:
        place = unfinished.dag_run_of(holder)
        return place is not None and not self.is_active(*place)

    def _sites(self, used: Sequence[tuple[str, str]]) -> list[Site]:
        """Those that runs have used, each with the node that it had then."""
        sites = []
        for name, node in used:
            try:
                sites.append(self.catalogue.get(Site, name).model_copy(update={"node": node}))
            except InputError as error:
                logger.warning("Cannot look at %s: %s", node, error)
        return sites

    def _tidy(self, site: Site, unfinished: Unfinished) -> Tidied:
        result = tidy_node(self.connect(site), site, partial(self._is_over, unfinished))
        if result.live:
            logger.info("%s is held by the live run %s", site.node, result.live)
        for name in result.removed:
            logger.warning("Removed %s, which a dead run had left on %s", name, site.node)
        if result.restored:
            logger.warning("Restored the settings of %s", site.node)
        return result

    def _dead(self, rows: Sequence[OpenRun], results: Sequence[Tidied]) -> list[OpenRun]:
        live, ousted = {each.live for each in results}, {each.ousted for each in results}
        return [
            row
            for row in rows
            if str(row.run_id) not in live
            and (str(row.run_id) in ousted or not self.is_active(row.dag_id, row.dag_run_id))
        ]


@contextmanager
def _logging_failure(where: str) -> Iterator[None]:
    """Log a failure to lift marks and go on, since the next round tries again."""
    try:
        yield
    except CotenantError as error:
        logger.warning("Cannot lift marks against autoscalers on %s: %s", where, error)
    except Exception:
        logger.exception("Cannot lift marks against autoscalers on %s", where)
