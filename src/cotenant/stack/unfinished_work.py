"""The work that `down` cuts off: which DAG runs it is, and how its nodes are given back.

Nothing else would give them back before the next `up`, since the teardown and the janitor need
Airflow. The work loses nothing by it: a run that resumes deploys fresh pods in any case.
"""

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
from cotenant.jobs.janitor import Unfinished, clean_up_node
from cotenant.kube.client import Cluster
from cotenant.kube.lease import NodeLease
from cotenant.kube.naming import RUN_LABEL
from cotenant.kube.node.autoscalers import may_patch_node, protected_nodes, release_node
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
# For each DAG: what its work is called, and what it does when it resumes.
_KINDS = {
    STUDY_DAG_ID: ("study", "keeps its verified points, and measures the rest"),
    POWER_DAG_ID: ("power run", "starts its recording again, unless that had ended"),
    PROBE_DAG_ID: ("probe run", "keeps the probes that succeeded, and runs the rest"),
    **dict.fromkeys(SWEEP_DAG_IDS, ("sweep", "keeps its stored cases, and simulates the rest")),
}
_RUN = ("run", _KINDS[STUDY_DAG_ID][1])


class Work(NamedTuple):
    """A DAG run that is queued or running."""

    dag_id: str
    run_id: str
    # The id in the form that `stop` takes.
    short_id: str

    def __str__(self) -> str:
        kind = _KINDS.get(self.dag_id, _RUN)[0]
        return f"The {kind} {self.short_id} ({self.dag_id} {self.run_id})"

    @property
    def how_it_resumes(self) -> str:
        return _KINDS.get(self.dag_id, _RUN)[1]


def active_work(state: StackState) -> list[Work]:
    """Return the queued and running DAG runs, oldest first, without the runs of a study.

    They are read from Airflow's database, so none of its services need be up.
    """
    options = "-c statement_timeout=10s"
    with psycopg.connect(
        state.database_url(AIRFLOW_ROLE), connect_timeout=5, options=options
    ) as db:
        rows = db.execute(_ACTIVE, [JANITOR_DAG_ID]).fetchall()
    study_prefixes = tuple(
        study_run_prefix(warehouse_id(*row)) for row in rows if row[0] == STUDY_DAG_ID
    )
    return [
        Work(dag_id, run_id, warehouse_id(dag_id, run_id, run_after).hex[:8])
        for dag_id, run_id, run_after in rows
        if not run_id.startswith(study_prefixes)
    ]


class _ConnectedSite(NamedTuple):
    site: Site
    cluster: Cluster


class HeldNodes:
    """The nodes that unfinished work holds, by a lease, by pods or by changed settings."""

    def __init__(self, warehouse: Engine) -> None:
        self._warehouse, self._unfinished = warehouse, Unfinished(warehouse)
        self._connected: dict[str, _ConnectedSite | None] = {}

    def read_connections(self) -> None:
        """Look the sites up while Airflow runs, since its connections may define them."""
        for name in self._site_names():
            with suppress(Exception):  # `give_back` tries again, and reports it.
                self._connect(name)

    def give_back(self) -> Iterator[str]:
        """Clear each site, once Airflow has stopped. Yield what stays held, and why."""
        for name in self._site_names():
            try:
                if connected := self._connect(name):
                    with step(f"Giving back the site {name}"):
                        self._clear(*connected)
            except Exception as error:  # noqa: BLE001 - one site must not hold up the others.
                yield self._still_held(name, error)

    def _connect(self, name: str) -> _ConnectedSite | None:
        """Return a site with its cluster, or None if stopping the embedded node clears it."""
        if name not in self._connected:
            site = catalogue_with_connections().get(Site, name)
            needs_no_cleanup = site.kubernetes_conn_id == KUBERNETES_CONN_ID and not may_patch_node(
                site
            )
            self._connected[name] = (
                None if needs_no_cleanup else _ConnectedSite(site, cluster_of(site))
            )
        return self._connected[name]

    def _clear(self, site: Site, cluster: Cluster) -> None:
        """Release our leases on the site's nodes, delete our pods, and restore the settings."""

        def is_ours(holder: str) -> bool:
            return self._unfinished.dag_run_of(holder) is not None

        for node in (node for name, node in self._unfinished.sites() if name == site.name):
            if (holding := NodeLease(cluster, node, "", "").holding()) and is_ours(holding.holder):
                NodeLease(cluster, node, holding.holder, "").release()
            tidied = clean_up_node(cluster, site.model_copy(update={"node": node}), is_ours)
            if tidied.removed:
                say(f"Removed from {node}: {', '.join(tidied.removed)}")
            if tidied.restored:
                say(f"Restored the settings of {node}")
        for node in protected_nodes(cluster) if may_patch_node(site) else []:
            if release_node(cluster, node, lambda holder, _: is_ours(holder)):
                say(f"Autoscalers may remove {node} again")

    def _site_names(self) -> list[str]:
        """Return the sites of open runs, jobs and studies. A study marks nodes between runs too."""
        is_open, chosen = studies.c.status == "running", studies.c.settings["site"].astext
        sites_of_runs = (
            select(runs.c.site).join(studies).where(is_open, runs.c.origin == "measured")
        )
        with self._warehouse.connect() as connection:
            names = set(connection.scalars(sites_of_runs.union(select(chosen).where(is_open))))
        names |= {row.site for row in (*self._unfinished.runs(), *self._unfinished.jobs())}
        return sorted(filter(None, names))

    def _still_held(self, name: str, error: Exception) -> str:
        """Return the message for a site that could not be cleared, with how to do it by hand."""
        failure = f"The site {name} could not be given back: {error}"
        rows = (*self._unfinished.runs(), *self._unfinished.jobs())
        if not (ids := ",".join(str(row.run_id) for row in rows if row.site == name)):
            return f"{failure}\nIts node may still be marked so that autoscalers do not remove it."
        return (
            f"{failure}\n"
            "Its pods may still hold their GPUs, and its node keeps the run's settings. "
            f"To free the GPUs yourself: kubectl delete pods -A -l '{RUN_LABEL} in ({ids})'"
        )
