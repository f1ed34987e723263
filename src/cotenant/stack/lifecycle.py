"""Bring the whole stack up, and down. Both can be repeated, and `up` restarts what has died."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import psycopg
from filelock import FileLock
from kubernetes.config import new_client_from_config
from sqlalchemy.exc import SQLAlchemyError

from cotenant.common.errors import CotenantError, InputError
from cotenant.common.paths import command_name, home_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.site import EMBEDDED_GPU_SITE, Site
from cotenant.exchange.upgrade import migrate
from cotenant.kube.client import Cluster
from cotenant.kube.lease import NodeLease
from cotenant.stack import postgres
from cotenant.stack.airflow.api import AirflowApi, LostDagsError
from cotenant.stack.airflow.services import (
    airflow_environment,
    migrate_airflow,
    needs_migration,
    start_airflow,
    stop_airflow,
)
from cotenant.stack.clusters import cluster_at, current_context, grant_access
from cotenant.stack.embedded_site import (
    KUBERNETES_CONN_ID,
    remove_site,
    runs_kubeconfig,
    write_embedded_site,
)
from cotenant.stack.gpus.site import set_up_gpus
from cotenant.stack.node import LocalNode, inspect_host
from cotenant.stack.pod_software import PodSoftware, obtain_pod_software
from cotenant.stack.processes import reserved_port
from cotenant.stack.progress import say, step
from cotenant.stack.services import (
    AIRFLOW_SERVICES,
    API_SERVER,
    DAG_PROCESSOR,
    POSTGRES,
    SCHEDULER,
    current_template_folders,
    daemon,
    needs_start,
    require_same_templates,
)
from cotenant.stack.state import ANALYST_ROLE, WAREHOUSE_ROLE, StackState
from cotenant.stack.unfinished_work import HeldNodes, active_work
from cotenant.study.plan.build import dag_ids
from cotenant.warehouse.connection import engine_at
from cotenant.warehouse.schema import allow_reading


def local_node() -> LocalNode:
    return LocalNode(home_dir() / "node")


def local_cluster() -> Cluster:
    """Return a client of the embedded node, with an administrator's rights."""
    return Cluster(lambda: new_client_from_config(str(local_node().kubeconfig)))


def up(
    kubeconfig: Path | None = None,
    local: bool = False,
    context: str | None = None,
    find_gpus: bool = True,
) -> None:
    """Start Postgres, Airflow and, unless a kubeconfig names a cluster, the embedded node.

    Given neither a kubeconfig nor `local`, it starts the same parts as the last time.
    Without `find_gpus`, NVIDIA's driver is not called, and the node keeps any GPUs that it has.
    """
    if context and not kubeconfig:
        raise InputError("--context needs --kubeconfig")
    if kubeconfig:
        kubeconfig = kubeconfig.expanduser().absolute()
        context = context or context_to_pin(StackState.load(), kubeconfig)
        cluster_at(kubeconfig, context)
    with _home_lock(), _explaining_ctrl_c():
        state = StackState.load() or StackState()
        state.local_node = local or (state.local_node and not kubeconfig)
        if state.local_node and (problems := inspect_host().problems):
            raise CotenantError("\n".join(["This machine cannot run the local node:", *problems]))
        pin_cluster(state, kubeconfig, context)
        software = obtain_pod_software() if state.local_node else None
        with local_node().starting() if software else contextlib.nullcontext():
            start_warehouse(state)
            state.save()
            _migrate_airflow(state)
        spare_cores = _prepare_node(software, find_gpus) if software else []
        with _airflow_address(state):
            cut_off = active_work(state) if needs_start(SCHEDULER) else []
            _start_airflow(state, spare_cores)
        _unfinished_down_marker().unlink(missing_ok=True)
    for work in cut_off:
        say(f"{work} resumes now: it {work.how_it_resumes}.")
        say(f"  To end it: {command_name()} stop {work.short_id}")


def context_to_pin(state: StackState | None, kubeconfig: Path) -> str:
    """Return the kubeconfig's current context, or refuse if another one is already pinned.

    Repeating `up` after working on another cluster must not move a running study there.
    """
    current = current_context(kubeconfig)
    pinned = state.kube_context if state and state.kubeconfig == str(kubeconfig) else None
    if pinned not in (None, current):
        raise InputError(
            f"cotenant uses the context {pinned} of {kubeconfig}, whose current context is now "
            f"{current}. Say which to use, with --context {pinned} or --context {current}"
        )
    return current


def pin_cluster(state: StackState, kubeconfig: Path | None, context: str | None) -> None:
    """Record the user's kubeconfig and context in `state`, and stop Airflow if they changed.

    The context is kept by name, since kubectl and the clouds' tools rewrite the current one.
    """
    before = state.cluster_extra
    if kubeconfig:
        state.kubeconfig, state.kube_context = str(kubeconfig), context
    elif state.kubeconfig and not state.kube_context and Path(state.kubeconfig).exists():
        state.kube_context = current_context(Path(state.kubeconfig))
    if state.cluster_extra != before:
        stop_airflow()  # It learns its connections when it starts.
        say(f"Runs will use the context {state.kube_context} of {state.kubeconfig}")


def down() -> None:
    """Stop every service. Unfinished work gives its nodes back, and resumes at the next `up`."""
    if not home_dir().is_dir():
        return
    with (
        _home_lock(),
        _explaining_ctrl_c(),
        step("Stopping the stack"),
        contextlib.ExitStack() as stops,
    ):
        # These run in reverse order, and one that fails does not hold up the rest.
        stops.callback(postgres.stop_postgres)
        stops.callback(local_node().stop)
        stops.callback(stop_airflow)
        was_up = any(daemon(name).pid() or daemon(name).has_died() for name in AIRFLOW_SERVICES)
        if (was_up or _unfinished_down_marker().exists()) and (state := StackState.load()):
            _suspend_work(state)


def _suspend_work(state: StackState) -> None:
    """Stop Airflow, say what that has cut off, and give back the nodes that it held."""
    with contextlib.suppress(OSError):  # The disk may be full.
        _unfinished_down_marker().touch()
    retry_advice = f"To try again, repeat: {command_name()} down"
    try:
        if not postgres.accepts_connections(state):
            _restart_postgres(state)
        held = HeldNodes(engine_at(state.database_url(WAREHOUSE_ROLE)))
        held.read_connections()
        stop_airflow()
        unfinished = active_work(state)
        for work in unfinished:
            say(f"{work} has not finished.")
            say(f"  It resumes at the next `{command_name()} up`: it {work.how_it_resumes}.")
            say(f"  To end it for good, run after that: {command_name()} stop {work.short_id}")
        if unfinished and local_node().is_running():
            say("Any pods on the embedded node end with that node.")
        still_held = list(held.give_back())
    except (CotenantError, psycopg.Error, SQLAlchemyError) as error:
        raise CotenantError(
            f"Cannot tell whether unfinished work still has pods on a cluster: {error}\n"
            f"The stack has stopped. {retry_advice}"
        ) from None
    if still_held:
        raise CotenantError("\n".join([*still_held, f"The stack has stopped. {retry_advice}"]))
    _unfinished_down_marker().unlink(missing_ok=True)


def _unfinished_down_marker() -> Path:
    """Return the file that exists while a `down` has yet to give the nodes back."""
    return home_dir() / "down.unfinished"


def running_warehouse() -> StackState:
    """Return the stack's state, starting Postgres alone if it is down.

    Importing and reporting need no other service.
    """
    with _home_lock():
        state = StackState.load() or StackState()
        if needs_start(POSTGRES):
            start_warehouse(state)
            say(f"It stays up until: {command_name()} down")
        return state


def start_warehouse(state: StackState) -> None:
    """Start Postgres if it is down, create its roles and databases, and migrate the warehouse."""
    postgres.postgres_programs()
    with step("Starting Postgres and migrating the warehouse"):
        if needs_start(POSTGRES):
            _restart_postgres(state)
        else:  # Its supervisor may just have started it again.
            daemon(POSTGRES).wait_until(partial(postgres.accepts_connections, state), 120)
        postgres.create_databases(state)
        warehouse = engine_at(state.database_url(WAREHOUSE_ROLE))
        migrate(warehouse)
        allow_reading(warehouse, ANALYST_ROLE)


def _restart_postgres(state: StackState) -> None:
    """Start Postgres afresh, on its last port if that is still free."""
    daemon(POSTGRES).stop(grace_s=0)
    with reserved_port(state.postgres_port) as port:
        if port != state.postgres_port:
            stop_airflow()  # It would go on calling the old port.
        state.postgres_port = port
        state.save()
        postgres.start_postgres(state)


def _migrate_airflow(state: StackState) -> None:
    if needs_migration(state):
        stop_airflow()
        with step("Migrating Airflow's database"):
            env = airflow_environment(state, runs_kubeconfig())
            migrate_airflow(state, env)


def _prepare_node(software: PodSoftware, find_gpus: bool) -> list[int]:
    """Give the local node its sites and RBAC, and return the cores that are not measured."""
    node = local_node()
    embedded = write_embedded_site(node, software)
    if NodeLease(local_cluster(), node.name, "", "").owner():
        node.resume_gpu_processes()  # A run's own tenants must not move its site to other GPUs.
    elif find_gpus:
        set_up_gpus(node, embedded)
    elif not node.offers_gpus():
        remove_site(EMBEDDED_GPU_SITE)
    local_sites = [
        each for each in Catalogue().readable(Site) if each.kubernetes_conn_id == KUBERNETES_CONN_ID
    ]
    grant_access(node.kubeconfig, local_sites, runs_kubeconfig())
    return embedded.load_cores


@contextlib.contextmanager
def _airflow_address(state: StackState) -> Iterator[None]:
    """Choose and reserve the API server's port for the block, unless that server already runs."""
    with contextlib.ExitStack() as reservation:
        if needs_start(API_SERVER):
            stop_airflow()  # The others must learn its port, which may change.
            state.airflow_port = reservation.enter_context(reserved_port(state.airflow_port))
            state.template_folders = current_template_folders()
            state.save()
        yield


def _start_airflow(state: StackState, spare_cores: list[int]) -> None:
    """Start Airflow's services, and wait until they are healthy and have parsed every DAG."""
    require_same_templates(state)
    env = airflow_environment(state, runs_kubeconfig())
    api, began = AirflowApi(state), datetime.now(UTC)
    is_new_processor = needs_start(DAG_PROCESSOR)
    with step("Starting Airflow"):
        start_airflow(state, env, spare_cores)
        for name in AIRFLOW_SERVICES:
            daemon(name).wait_until(partial(api.is_healthy, name), timeout_s=180)
        if not is_new_processor:
            with contextlib.suppress(LostDagsError):
                return api.refresh_dags(dag_ids(Catalogue()))
            # A new processor parses every file.
            daemon(DAG_PROCESSOR).stop(grace_s=3)
            start_airflow(state, env, spare_cores)
        return api.await_dags(dag_ids(Catalogue()), parsed_since=began)


@contextlib.contextmanager
def _explaining_ctrl_c() -> Iterator[None]:
    """Say what is still running if Ctrl-C interrupts the block."""
    try:
        yield
    except KeyboardInterrupt:
        daemons = [daemon(POSTGRES), local_node().daemon, *map(daemon, AIRFLOW_SERVICES)]
        running = ", ".join(each.name for each in daemons if each.pid())
        say(f"Interrupted. Still running: {running or 'no service'}.")
        if _unfinished_down_marker().exists():
            say("Unfinished work may still have pods on your cluster, which `down` removes.")
        say(
            f"`{command_name()} up` starts everything, and "
            f"`{command_name()} down` stops everything."
        )
        raise


@contextlib.contextmanager
def _home_lock() -> Iterator[None]:
    """Create the home if need be, and keep other commands from starting or stopping its stack."""
    try:
        home_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        (home_dir() / "stack.lock").touch()
    except OSError as error:
        raise InputError(f"Cannot use {home_dir()} as COTENANT_HOME: {error.strerror}") from None
    with FileLock(home_dir() / "stack.lock"):
        yield
