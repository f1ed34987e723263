"""The node's lease, and the clean-up that only its holder may do."""

from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest

from cotenant.benchmark.deploy.manifests import load_pod
from cotenant.kube.agents import programs_config_map
from cotenant.kube.cleanup import remove_leftovers, remove_run
from cotenant.kube.lease import LEASE_DURATION_S, LeaseLostError, NodeLease, fenced
from cotenant.kube.pods import AttemptId
from tests.support.builders import ATTEMPT, plan
from tests.support.fake_cluster import FakeCluster


class FakeLeases:
    def __init__(self):
        self.cluster, self.now = FakeCluster(), datetime(2030, 1, 1, tzinfo=UTC)

    def lease(self, run, node="node"):
        return NodeLease(self.cluster, node, run, f"the run {run}", lambda: self.now)

    def wait(self, durations):
        self.now += timedelta(seconds=durations * LEASE_DURATION_S)


@pytest.fixture
def leases():
    return FakeLeases()


def test_a_second_run_waits_and_learns_for_whom(leases):
    assert leases.lease("a").try_acquire() is None
    assert leases.lease("b").try_acquire() == "the run a"
    assert leases.lease("b", node="other").try_acquire() is None
    leases.lease("a").release()
    assert leases.lease("b").try_acquire() is None


def test_a_renewed_lease_does_not_expire(leases):
    leases.lease("a").try_acquire()
    for _ in range(3):
        leases.wait(0.9)
        leases.lease("a").renew()
        assert leases.lease("b").try_acquire() == "the run a"


def test_a_former_owner_can_neither_release_nor_renew_its_successors_lease(leases):
    leases.lease("a").try_acquire()
    leases.wait(1.1)
    assert leases.lease("b").try_acquire() is None
    leases.lease("a").release()
    with pytest.raises(LeaseLostError, match="the run b has it"):
        leases.lease("a").renew()
    assert leases.lease("c").try_acquire() == "the run b"


def test_of_two_runs_that_find_the_node_free_one_gets_it(leases, monkeypatch):
    leases.lease("a").try_acquire()
    monkeypatch.setattr(leases.cluster, "lease", lambda *_: None)
    assert leases.lease("b").try_acquire() is not None


def test_a_step_that_loses_the_node_fails(leases):
    def step():
        with leases.lease("a").heartbeat():
            leases.wait(2)
            leases.lease("b").try_acquire()

    leases.lease("a").try_acquire()
    with pytest.raises(LeaseLostError):
        step()


def test_cleanup_removes_only_dead_attempts_on_its_own_node(leases):
    run_plan, cluster = plan(), leases.cluster
    elsewhere = run_plan.model_copy(
        update={"site": run_plan.site.model_copy(update={"node": "other"})}
    )
    live, dead, far = (
        AttemptId(ATTEMPT.run_id, 2),
        AttemptId(UUID(int=2**100), 1),
        AttemptId(UUID(int=2**101), 1),
    )
    for where, attempt in [
        (run_plan, live),
        (run_plan, ATTEMPT),
        (run_plan, dead),
        (elsewhere, far),
    ]:
        cluster.pod_objects.append(load_pod(where, attempt))
        cluster.config_map_objects.append(programs_config_map(where, attempt, {}))
    cluster.pod_objects.append(
        {"metadata": {"name": "production", "namespace": "cotenant", "labels": {}}}
    )

    assert remove_leftovers(cluster, run_plan.site.node, live) == [
        ATTEMPT.name("load"),
        dead.name("load"),
    ]
    assert remove_run(cluster, str(live.run_id)) == [live.name("load")]
    left = [each["metadata"]["name"] for each in cluster.pod_objects + cluster.config_map_objects]
    assert left == [far.name("load"), "production", far.name("programs")]


def test_a_former_owner_that_wakes_up_cannot_delete_its_successors_pods(leases):
    run_plan, former = plan(), leases.lease("a")
    former.try_acquire()
    leases.wait(1.1)
    leases.lease("b").try_acquire()
    successors = [load_pod(run_plan, AttemptId(UUID(int=2**100), 1))]
    leases.cluster.pod_objects = list(successors)
    ours = fenced(leases.cluster, former)
    with pytest.raises(LeaseLostError):
        remove_leftovers(ours, run_plan.site.node, ATTEMPT)
    with pytest.raises(LeaseLostError):
        ours.patch_node(run_plan.site.node, {})
    assert leases.cluster.pod_objects == successors
