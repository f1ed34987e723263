from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest

from cotenant.benchmark.deploy.agent_pods import load_pod
from cotenant.kube.cleanup import remove_leftovers, remove_run
from cotenant.kube.lease import LEASE_DURATION_S, LeaseLostError, NodeLease, fenced
from cotenant.kube.naming import AttemptId
from cotenant.kube.programs import programs_config_map
from tests.support.builders import ATTEMPT, plan
from tests.support.fake_cluster import FakeCluster


class World:
    def __init__(self):
        self.cluster, self.now = FakeCluster(), datetime(2030, 1, 1, tzinfo=UTC)

    def lease(self, run, node="node"):
        return NodeLease(self.cluster, node, run, f"the run {run}", lambda: self.now)

    def wait(self, leases):
        self.now += timedelta(seconds=leases * LEASE_DURATION_S)


@pytest.fixture
def world():
    return World()


def test_a_second_run_waits_and_learns_for_whom(world):
    assert world.lease("a").try_acquire() is None
    assert world.lease("b").try_acquire() == "the run a"
    assert world.lease("b", node="other").try_acquire() is None
    world.lease("a").release()
    assert world.lease("b").try_acquire() is None


def test_a_renewed_lease_does_not_expire(world):
    world.lease("a").try_acquire()
    for _ in range(3):
        world.wait(0.9)
        world.lease("a").renew()
        assert world.lease("b").try_acquire() == "the run a"


def test_a_former_owner_can_neither_release_nor_renew_its_successors_lease(world):
    world.lease("a").try_acquire()
    world.wait(1.1)
    assert world.lease("b").try_acquire() is None
    world.lease("a").release()
    with pytest.raises(LeaseLostError, match="the run b has it"):
        world.lease("a").renew()
    assert world.lease("c").try_acquire() == "the run b"


def test_of_two_runs_that_find_the_node_free_one_gets_it(world, monkeypatch):
    world.lease("a").try_acquire()
    monkeypatch.setattr(world.cluster, "lease", lambda *_: None)
    assert world.lease("b").try_acquire() is not None


def test_a_step_that_loses_the_node_fails(world):
    def step():
        with world.lease("a").heartbeat():
            world.wait(2)
            world.lease("b").try_acquire()

    world.lease("a").try_acquire()
    with pytest.raises(LeaseLostError):
        step()


def test_a_sweep_removes_only_dead_attempts_on_its_own_node(world):
    made, cluster = plan(), world.cluster
    elsewhere = made.model_copy(update={"site": made.site.model_copy(update={"node": "other"})})
    live, dead, far = (
        AttemptId(ATTEMPT.run_id, 2),
        AttemptId(UUID(int=2**100), 1),
        AttemptId(UUID(int=2**101), 1),
    )
    for where, attempt in [(made, live), (made, ATTEMPT), (made, dead), (elsewhere, far)]:
        cluster.pod_objects.append(load_pod(where, attempt))
        cluster.config_map_objects.append(programs_config_map(where, attempt, {}))
    cluster.pod_objects.append(
        {"metadata": {"name": "production", "namespace": "cotenant", "labels": {}}}
    )

    assert remove_leftovers(cluster, made.site.node, live) == [
        ATTEMPT.name("load"),
        dead.name("load"),
    ]
    assert remove_run(cluster, str(live.run_id)) == [live.name("load")]
    left = [each["metadata"]["name"] for each in cluster.pod_objects + cluster.config_map_objects]
    assert left == [far.name("load"), "production", far.name("programs")]


def test_a_former_owner_that_wakes_up_cannot_sweep_its_successor_away(world):
    made, former = plan(), world.lease("a")
    former.try_acquire()
    world.wait(1.1)
    world.lease("b").try_acquire()
    successors = [load_pod(made, AttemptId(UUID(int=2**100), 1))]
    world.cluster.pod_objects = list(successors)
    ours = fenced(world.cluster, former)
    with pytest.raises(LeaseLostError):
        remove_leftovers(ours, made.site.node, ATTEMPT)
    with pytest.raises(LeaseLostError):
        ours.patch_node(made.site.node, {})
    assert world.cluster.pod_objects == successors
