"""What power runs and probes have in common, against a real warehouse and a cluster in memory."""

from functools import partial
from uuid import uuid4

import pytest

from cotenant.common.errors import CotenantError
from cotenant.config.job_plans import JobPlan
from cotenant.jobs.interruptions import Ending
from cotenant.jobs.janitor import Janitor
from cotenant.jobs.node_job import NodeJob
from cotenant.jobs.teardown import tear_down
from cotenant.kube.agents import programs_config_map
from cotenant.kube.pods import AttemptId
from cotenant.orchestration.dags.janitor import clear_nodes_and_rows
from tests.support.builders import plan
from tests.support.fake_cluster import FakeCluster


@pytest.fixture
def cluster():
    cluster = FakeCluster()
    cluster.node = lambda _: None
    return cluster


def open_job(engine, cluster, name="it", needs_node=True):
    job_plan = JobPlan(site=plan().site, settings={}, time_limit_s=60, needs_node=needs_node)
    job = NodeJob(uuid4(), "node_probe", name, job_plan, lambda: cluster, engine)
    if needs_node:
        assert job.lease.try_acquire() is None
        cluster.config_map_objects.append(programs_config_map(job_plan, AttemptId(job.id, 1), {}))
    job.open_attempt()
    return job


def tear_down_job(job, *steps):
    tear_down(job, lambda attempt: [partial(step, attempt) for step in steps])


def conclude(job, *problems):
    assert job.close(Ending(), problems) is None
    job.require_success()


def fail(*_):
    raise CotenantError("the first cause")


def test_the_node_comes_back_although_a_last_step_fails(engine, cluster):
    job = open_job(engine, cluster)
    with pytest.raises(CotenantError, match="first cause"):
        tear_down_job(job, fail, lambda attempt: attempt.save_file("log", "a.log", b"kept\0"))
    assert (cluster.leases, cluster.config_map_objects) == ({}, [])
    with pytest.raises(CotenantError, match="teardown: the first cause"):
        conclude(job, "an effect")
    with pytest.raises(CotenantError, match="has ended"), job.step():
        pass


def test_a_task_that_is_cleared_alone_can_mend_the_job_but_not_a_failed_step(engine, cluster):
    job = open_job(engine, cluster)
    tear_down_job(job)
    with pytest.raises(CotenantError, match="not pushed"):
        conclude(job, "not pushed")
    conclude(job)
    assert job.row.outcome() == ("succeeded", None)

    job = open_job(engine, cluster, "other")
    with pytest.raises(CotenantError), job.step():
        fail()
    tear_down_job(job)
    with pytest.raises(CotenantError, match="the first cause"):
        conclude(job)
    job.lease.try_acquire()
    job.open_attempt()
    assert (job.row.live_attempt(), job.row.outcome()) == (2, ("running", None))


def test_a_job_on_stored_data_never_reaches_for_the_cluster(engine):
    job = open_job(engine, None, needs_node=False)
    tear_down_job(job, fail)
    conclude(job)
    assert job.row.outcome() == ("succeeded", None)


def test_the_janitor_closes_a_dead_job_and_leaves_a_live_one(engine, cluster, catalogue, rows):
    dead = open_job(engine, cluster, "dead")
    dead.lease.release()
    live = open_job(engine, cluster, "live")
    cluster.config_map_objects.append(programs_config_map(dead.plan, AttemptId(dead.id, 1), {}))
    clear_nodes_and_rows(
        Janitor(catalogue, engine, lambda _: cluster, lambda _, name: name == "live")
    )
    found = {row["job_id"]: row["status"] for row in rows("SELECT * FROM results.node_jobs")}
    assert (found[dead.id], found[live.id]) == ("failed", "running")
    [left] = cluster.config_map_objects
    assert left["metadata"]["labels"]["cotenant/run"] == str(live.id)
