"""The janitor against a real warehouse, and a cluster in memory."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from cotenant.benchmark.deploy.agent_pods import load_pod
from cotenant.common.errors import CotenantError
from cotenant.jobs.janitor import Janitor
from cotenant.kube.client import UnreachableError
from cotenant.kube.lease import LEASE_DURATION_S, NodeLease
from cotenant.kube.naming import AttemptId
from cotenant.kube.programs import programs_config_map
from cotenant.orchestration.dags.janitor import clear_nodes_and_rows
from cotenant.study.store.studies import open_study
from tests.support.builders import plan
from tests.support.fake_cluster import FakeCluster
from tests.support.stored_run import HIGH, LOW, StoredAttempt, pair


class World:
    def __init__(self, engine, catalogue):
        self.engine, self.cluster, self.active = engine, FakeCluster(), set()
        self.janitor = Janitor(
            catalogue, engine, lambda _: self.cluster, lambda _, run: run in self.active
        )
        self.cluster.pod_objects.append({"metadata": {"name": "production", "labels": {}}})

    def run(self, name, is_active=False):
        stored = StoredAttempt(self.engine, uuid4(), dag_run_id=name)
        self.plant(stored.run_id)
        self.active |= {name} if is_active else set()
        return stored

    def plant(self, run_id):
        self.cluster.pod_objects.append(load_pod(plan(), AttemptId(run_id, 1)))
        self.cluster.config_map_objects.append(
            programs_config_map(plan(), AttemptId(run_id, 1), {})
        )

    def lease_to(self, run_id, lapsed_s):
        then = datetime.now(UTC) - timedelta(seconds=LEASE_DURATION_S + lapsed_s)
        NodeLease(self.cluster, plan().site.node, str(run_id), "it", lambda: then).try_acquire()

    def owners(self):
        found = self.cluster.pod_objects + self.cluster.config_map_objects
        holders = {each["spec"]["holderIdentity"] for each in self.cluster.leases.values()}
        return holders | {each["metadata"]["labels"].get("cotenant/run") for each in found}


@pytest.fixture
def world(engine, catalogue):
    return World(engine, catalogue)


def test_only_a_dead_runs_pods_go_and_only_its_row_is_closed(world):
    dead, live = world.run("dead"), world.run("live", is_active=True)
    world.lease_to(live.run_id, -100)
    lease = dict(world.cluster.leases)
    clear_nodes_and_rows(world.janitor)
    assert (world.owners(), world.cluster.leases) == ({None, str(live.run_id)}, lease)
    assert live.row.outcome() == ("running", None)
    assert dead.row.outcome() == (
        "failed",
        "it ended without its teardown, and the janitor closed it; "
        "only 0 of 2 points were measured",
    )


@pytest.mark.parametrize(
    ("lapsed_s", "is_active", "is_dead"),
    [(-10, False, False), (10, False, True), (10, True, False), (3600, True, True)],
    ids=["tearing down", "ended", "between two tasks", "stuck"],
)
def test_a_run_is_dead_once_its_lease_and_airflow_both_give_it_up(
    world, lapsed_s, is_active, is_dead
):
    run = world.run("it", is_active)
    world.lease_to(run.run_id, lapsed_s)
    clear_nodes_and_rows(world.janitor)
    assert world.owners() == ({None} if is_dead else {None, str(run.run_id)})
    assert run.row.outcome()[0] == ("failed" if is_dead else "running")


def test_another_installations_run_gets_the_benefit_of_the_doubt(world):
    world.run("ours")
    world.plant(stranger := uuid4())
    world.lease_to(stranger, 10)
    clear_nodes_and_rows(world.janitor)
    assert world.owners() == {None, str(stranger)}


def test_a_run_that_starts_while_the_janitor_looks_is_left_alone(world):
    world.run("dead")
    read_lease, newcomer = world.cluster.lease, []

    def lease_after_a_start(*where):
        found, world.cluster.lease = read_lease(*where), read_lease
        newcomer.append(world.run("new", is_active=True))
        world.lease_to(newcomer[0].run_id, -100)
        return found

    world.cluster.lease = lease_after_a_start
    clear_nodes_and_rows(world.janitor)
    assert str(newcomer[0].run_id) in world.owners()
    assert newcomer[0].row.outcome()[0] == "running"


def test_a_dead_run_with_a_complete_and_proven_result_has_succeeded(world):
    run = world.run("it")
    run.prove("before")
    for level in (LOW, HIGH):
        run.store.add_point(level, pair())
    run.prove("after")
    clear_nodes_and_rows(world.janitor)
    assert run.row.outcome() == ("succeeded", None)


def test_rows_are_closed_and_the_trouble_is_named_when_the_cluster_is_away(world, engine, rows):
    def unreachable(*_):
        raise UnreachableError("no route")

    run, world.cluster.pods = world.run("it"), unreachable
    for name in ("over", "going on"):
        slot = {"position": 1, "round": 1, "arm": "a", "dag_id": "bench_a", "dag_run_id": name}
        open_study(engine, uuid4(), name, {"modes": ["a"]}, [slot])
    world.active.add("going on")
    with pytest.raises(CotenantError, match="example: no route"):
        clear_nodes_and_rows(world.janitor)
    assert run.row.outcome()[0] == "failed"
    studies = {each["dag_run_id"]: each["status"] for each in rows("SELECT * FROM results.studies")}
    assert studies == {"over": "failed", "going on": "running"}
