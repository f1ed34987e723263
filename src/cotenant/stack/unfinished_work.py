"""The DAG runs that have not ended, read from Airflow's database so that no service need be up."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psycopg
from sqlalchemy import Engine, select

from cotenant.config.identity import (
    JANITOR_DAG_ID,
    POWER_DAG_ID,
    PROBE_DAG_ID,
    STUDY_DAG_ID,
    SWEEP_DAG_IDS,
    study_run_prefix,
    warehouse_id,
)
from cotenant.config.site import Site
from cotenant.jobs.janitor import Unfinished, tidy_node
from cotenant.kube.client import Cluster
from cotenant.kube.lease import NodeLease
from cotenant.kube.naming import RUN_LABEL
from cotenant.kube.node.autoscalers import kept_nodes, may_patch_node, release_node
from cotenant.stack.clusters import cluster_of
from cotenant.stack.connections import catalogue_with_connections
from cotenant.stack.embedded_site import KUBERNETES_CONN_ID
from cotenant.stack.progress import say, step
from cotenant.stack.state import AIRFLOW_ROLE, StackState
from cotenant.warehouse.tables import runs, studies

_ACTIVE = """
    SELECT dag_id, run_id, run_after FROM dag_run
    WHERE state IN ('queued', 'running') AND dag_id <> %s ORDER BY id
"""
# By DAG: what such work is called, and what it does when it resumes.
_KINDS = {
    STUDY_DAG_ID: ("study", "keeps its verified points, and measures the rest"),
    POWER_DAG_ID: ("power run", "starts its recording again, unless that had ended"),
    PROBE_DAG_ID: ("probe run", "keeps the probes that succeeded, and runs the rest"),
    **dict.fromkeys(SWEEP_DAG_IDS, ("sweep", "keeps its stored cases, and simulates the rest")),
}
_RUN = ("run", _KINDS[STUDY_DAG_ID][1])


class Work(NamedTuple):
    dag_id: str
    run_id: str
    # As `stop` takes it.
    short_id: str

    def __str__(self) -> str:
        kind = _KINDS.get(self.dag_id, _RUN)[0]
        return f"The {kind} {self.short_id} ({self.dag_id} {self.run_id})"

    @property
    def how_it_resumes(self) -> str:
        return _KINDS.get(self.dag_id, _RUN)[1]


def active_work(state: StackState) -> list[Work]:
    """Return what is queued or running, oldest first. A study stands for its own runs."""
    options = "-c statement_timeout=10s"
    with psycopg.connect(
        state.database_url(AIRFLOW_ROLE), connect_timeout=5, options=options
    ) as db:
        rows = db.execute(_ACTIVE, [JANITOR_DAG_ID]).fetchall()
    of_studies = tuple(
        study_run_prefix(warehouse_id(*row)) for row in rows if row[0] == STUDY_DAG_ID
    )
    return [
        Work(dag_id, run_id, warehouse_id(dag_id, run_id, run_after).hex[:8])
        for dag_id, run_id, run_after in rows
        if not run_id.startswith(of_studies)
    ]


class _Reached(NamedTuple):
    site: Site
    cluster: Cluster


class HeldNodes:
    def __init__(self, warehouse: Engine) -> None:
        self._warehouse, self._unfinished = warehouse, Unfinished(warehouse)
        self._reached: dict[str, _Reached | None] = {}

    def read_connections(self) -> None:
        """Look the sites up while Airflow runs, since its connections may define them."""
        for name in self._site_names():
            with suppress(Exception):  # `give_back` tries again, and reports it.
                self._reach(name)

    def give_back(self) -> Iterator[str]:
        """Clear each site, once Airflow has stopped. Yield what stays held, and why."""
        for name in self._site_names():
            try:
                if reached := self._reach(name):
                    with step(f"Giving back the site {name}"):
                        self._clear(*reached)
            except Exception as error:  # noqa: BLE001 - one site must not hold up the others.
                yield self._still_held(name, error)

    def _reach(self, name: str) -> _Reached | None:
        """Return None for a site on the embedded node that leaves nothing when the node stops."""
        if name not in self._reached:
            site = catalogue_with_connections().get(Site, name)
            is_needless = site.kubernetes_conn_id == KUBERNETES_CONN_ID and not may_patch_node(site)
            self._reached[name] = None if is_needless else _Reached(site, cluster_of(site))
        return self._reached[name]

    def _clear(self, site: Site, cluster: Cluster) -> None:
        def is_ours(holder: str) -> bool:
            return self._unfinished.dag_run_of(holder) is not None

        for node in (node for name, node in self._unfinished.sites() if name == site.name):
            if (holding := NodeLease(cluster, node, "", "").holding()) and is_ours(holding.holder):
                NodeLease(cluster, node, holding.holder, "").release()
            tidied = tidy_node(cluster, site.model_copy(update={"node": node}), is_ours)
            if tidied.removed:
                say(f"Removed from {node}: {', '.join(tidied.removed)}")
            if tidied.restored:
                say(f"Restored the settings of {node}")
        for node in kept_nodes(cluster) if may_patch_node(site) else []:
            if release_node(cluster, node, lambda holder, _: is_ours(holder)):
                say(f"Autoscalers may remove {node} again")

    def _site_names(self) -> list[str]:
        """Return the sites of open runs, jobs and studies. A study marks nodes between runs too."""
        is_open, chosen = studies.c.status == "running", studies.c.settings["site"].astext
        of_runs = select(runs.c.site).join(studies).where(is_open, runs.c.origin == "measured")
        with self._warehouse.connect() as connection:
            names = set(connection.scalars(of_runs.union(select(chosen).where(is_open))))
        names |= {row.site for row in (*self._unfinished.runs(), *self._unfinished.jobs())}
        return sorted(filter(None, names))

    def _still_held(self, name: str, error: Exception) -> str:
        told = f"The site {name} could not be given back: {error}"
        rows = (*self._unfinished.runs(), *self._unfinished.jobs())
        if not (ids := ",".join(str(row.run_id) for row in rows if row.site == name)):
            return f"{told}\nIts node may still be marked so that autoscalers do not remove it."
        return (
            f"{told}\nIts pods may still hold their GPUs, and its node keeps the run's settings. "
            f"To free the GPUs yourself: kubectl delete pods -A -l '{RUN_LABEL} in ({ids})'"
        )
