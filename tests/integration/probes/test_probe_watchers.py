"""Probes that watch a benchmark, on a node that is slow to start them."""

from uuid import uuid4

import pytest

from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.run import Run, RunAttempt
from cotenant.benchmark.steps import watchers
from cotenant.benchmark.steps.watchers import Watchers
from tests.support.probe_sites import catalogue_with
from tests.support.stored_run import HIGH, LOW, StoredAttempt, pair


class SlowNode:
    """A cluster that admits any pod without hostPID, and never starts it."""

    def __init__(self):
        self.pods = {}

    def refusal(self, pod):
        return "violates PodSecurity" if pod["spec"].get("hostPID") else None

    def create(self, part, pod):
        pod["metadata"]["creationTimestamp"] = "2027-01-15T12:00:00Z"
        self.pods[pod["metadata"]["name"]] = pod

    def pod(self, namespace, name):
        return self.pods.get(name)

    def events(self, pod):
        return []

    def delete_pod(self, namespace, name):
        del self.pods[name]


@pytest.fixture
def run_with(engine, tmp_path):
    def opened(cluster, **given):
        plan = plan_run(catalogue_with(tmp_path), "cpu_quota", {"site": "lab", **given})
        stored = StoredAttempt(engine, uuid4(), made=plan)
        run = Run(
            stored.run_id, "bench_cpu_quota", "manual", plan, lambda: cluster, engine, tmp_path
        )
        return stored, RunAttempt(run, stored.number)

    return opened


def test_watchers_that_are_not_up_are_gone_before_the_load_and_fail_no_run(
    run_with, rows, monkeypatch
):
    monkeypatch.setattr(watchers, "_START_LIMIT_S", 0)
    stored, attempt = run_with(node := SlowNode(), probes="pidstat, vmstat")
    Watchers(attempt).start(node.create, install_tools=None)
    assert len(node.pods) == 1
    Watchers(attempt).await_start()
    assert node.pods == {}
    stored.finish({LOW: pair(), HIGH: pair()})
    assert stored.row.outcome() == ("succeeded", None)
    query = "SELECT failure FROM results.probes WHERE run_id = %s ORDER BY probe"
    refused, late = (row["failure"] for row in rows(query, stored.run_id))
    assert "main-1: violates PodSecurity" in refused
    assert "not started" in late
