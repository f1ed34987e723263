"""The teardown, with a real warehouse and a cluster some of whose calls fail."""

import pytest

from cotenant.benchmark.deploy.manifests import load_pod
from cotenant.benchmark.run import Run, RunAttempt
from cotenant.benchmark.steps.teardown import last_steps
from cotenant.common.errors import CotenantError
from cotenant.jobs.teardown import tear_down
from cotenant.kube.pods import AttemptId
from tests.support.builders import plan
from tests.support.fake_cluster import FakeCluster
from tests.support.stored_run import StoredAttempt


class TimedOut(BaseException):
    """A timeout that, like Airflow's own, does not derive from `Exception`."""


@pytest.mark.parametrize("failure", [OSError, TimedOut])
def test_the_node_is_given_back_and_the_run_closed_whatever_else_fails(
    attempt, engine, tmp_path, failure
):
    def fail(*_):
        raise failure("no answer")

    cluster = FakeCluster()
    cluster.pod = cluster.log = fail
    cluster.pod_objects.append(load_pod(plan(), AttemptId(attempt.run_id, 1)))
    run = Run(
        attempt.run_id, "bench_cpu_quota", "manual", plan(), lambda: cluster, engine, tmp_path
    )
    run.lease.try_acquire()
    with pytest.raises(failure):
        tear_down(run, last_steps)
    assert (cluster.pod_objects, cluster.leases) == ([], {})
    assert run.row.outcome() == ("failed", f"teardown: {failure.__name__}: no answer")


def test_an_earlier_attempts_task_leaves_the_next_attempt_alone(attempt, engine, tmp_path):
    def cleared_meanwhile(*_):
        if run.row.live_attempt() == 1:
            StoredAttempt(engine, attempt.run_id)

    cluster = FakeCluster()
    cluster.pod = cluster.log = cleared_meanwhile
    cluster.pod_objects.append(load_pod(plan(), AttemptId(attempt.run_id, 2)))
    run = Run(
        attempt.run_id, "bench_cpu_quota", "manual", plan(), lambda: cluster, engine, tmp_path
    )
    run.lease.try_acquire()
    tear_down(run, last_steps)
    assert (len(cluster.pod_objects), len(cluster.leases), run.row.live_attempt()) == (1, 1, 2)
    with pytest.raises(CotenantError, match="Attempt 1 has ended"):
        RunAttempt(run, 1).require_current()
