"""Tests the running stack itself: large file transfers, open ports, and `down` then `up`."""

import hashlib
import json
import random
from uuid import uuid4

import psutil
import pytest
from kubernetes import client
from kubernetes.config import new_client_from_config

from cotenant.benchmark.deploy.deployment import AttemptPods
from cotenant.benchmark.deploy.manifests import load_pod
from cotenant.benchmark.plan.build import plan_run
from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.kube.agents import pod_programs, programs_config_map
from cotenant.kube.cleanup import remove_run
from cotenant.kube.lease import NodeLease
from cotenant.kube.pods import LOAD, AttemptId
from tests.support.exposure import assert_closed_to_others, processes_of
from tests.support.real_stack import DagRun

KUBELET_LOG_LIMIT = 10 * 2**20


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_result_larger_than_the_kubelets_log_limit_arrives_whole(stack):
    catalogue = Catalogue([bundled_dir() / "include/templates", stack.home / "templates"])
    plan, attempt, size = (
        plan_run(catalogue, "cpu_shared", {}),
        AttemptId(uuid4(), 1),
        6 * KUBELET_LOG_LIMIT,
    )
    core = client.CoreV1Api(new_client_from_config(str(stack.home / "node/kubeconfig")))
    pods = AttemptPods(stack.cluster, plan, attempt)
    lease = NodeLease(stack.cluster, plan.site.node, str(attempt.run_id), "a test")
    assert lease.try_acquire() is None
    try:
        stack.cluster.create_config_map(programs_config_map(plan, attempt, pod_programs()))
        core.create_namespaced_pod(plan.site.namespace, load_pod(plan, attempt))
        with pods.agent(LOAD) as agent:
            assert agent.files(".") == []
            content = f"__import__('random').Random(1).randbytes({size})"
            write = f"open('/var/cotenant/out/big', 'wb').write({content})"
            pods.execute(LOAD, [plan.site.runtimes["aiperf"].program, "-c", write])
            [file] = agent.files(".")
            fetched = agent.fetch(file)
    finally:
        remove_run(stack.cluster, str(attempt.run_id))
        lease.release()
    assert (
        hashlib.sha256(fetched).digest()
        == hashlib.sha256(random.Random(1).randbytes(size)).digest()
    )


def test_three_ports_listen_on_loopback_and_credentials_are_private(stack):
    assert_closed_to_others(stack.home)


def test_the_janitor_runs_by_itself_from_the_moment_of_the_start(stack):
    query = {"run_type": "scheduled", "order_by": "id"}
    first, *_ = stack.http.get("/dags/janitor/dagRuns", params=query).json()["dag_runs"]
    assert DagRun(stack, "janitor", first["dag_run_id"]).ending() == "success"


@pytest.mark.long
def test_down_leaves_nothing_running_and_up_finds_the_data_again(stack):
    run = stack.trigger("bench_cpu_shared", unknown=1)
    run.ending()
    stored = stack.rows("SELECT * FROM results.points ORDER BY point_id")
    started = processes_of(stack.home)
    stack.command("down")
    assert len(started) > 10
    assert [process for process in started if is_alive(process)] == []
    assert {
        row["state"] for row in json.loads(stack.command("status", "--format", "json").stdout)
    } == {"stopped"}

    stack.up()
    assert {
        row["state"] for row in json.loads(stack.command("status", "--format", "json").stdout)
    } == {"running"}
    assert stack.rows("SELECT * FROM results.points ORDER BY point_id") == stored
    assert run.get()["state"] == "failed"
