"""Runs the CPU modes' pods on the real node, with a busy loop as the engine.

The tests check what each tenant gets, and what the evidence and the collector report. tests/vm also
runs them on cgroup v2, where a whole study would be too slow.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from uuid import uuid4

import pytest
from kubernetes.config import new_client_from_config

from cotenant.benchmark.deploy.deployment import AttemptPods
from cotenant.benchmark.deploy.manifests import collector_pod, tenant_pod
from cotenant.benchmark.evidence.checks import judge
from cotenant.benchmark.plan.build import plan_run
from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.kube.agents import pod_programs, programs_config_map
from cotenant.kube.cleanup import remove_run
from cotenant.kube.client import Cluster
from cotenant.kube.pods import COLLECTOR, AttemptId
from tests.node.harness import PYTHON, eventually

pytestmark = pytest.mark.long
SAMPLES = 6
HELD_MIB = 40
# Without a limit, this program uses a whole core.
BUSY = f"held = b'x' * {HELD_MIB} * 2**20; print('busy', flush=True)\nwhile True: pass"


@pytest.fixture
def catalogue(harness, tmp_path):
    site = {
        "kubernetes_conn_id": "unused",
        "namespace": "default",
        "node": harness.node.name,
        "devices": [{"name": "cpu", "kind": "cpu", "cores": [0, 1], "memory_mib": 2000}],
        "host_paths": [*harness.node.host_paths(), str(Path(sys.base_prefix).resolve())],
        "runtimes": {"collector": {"image": harness.node.image, "program": PYTHON}},
    }
    engine = {
        "description": "A busy loop.",
        "runtime": site["runtimes"]["collector"],
        "device_kinds": ["cpu"],
        "port": 8000,
        "version_args": ["--version"],
        "prefix_caching": False,
        "args": ["-c", BUSY],
    }
    # The engine loads no weights, so a tenth of the memory holds it.
    light = {"model": "/none", "kind": "chat", "weights_mib": 1, "kv_bytes_per_token": 1}
    light["context_tokens"] = 4096
    templates = {"sites/here": site, "engines/busy": engine, "workloads/light": light}
    for name, template in templates.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.yaml").write_text(json.dumps(template))
    return Catalogue([bundled_dir() / "include/templates", tmp_path])


def plan_of(catalogue, mode, **params):
    usual = {"site": "here", "engine": "busy", "model": "light", "tenants": 2}
    return plan_run(catalogue, mode, usual | params)


@contextmanager
def deployed(harness, plan, with_collector=False):
    cluster = Cluster(lambda: new_client_from_config(str(harness.node.kubeconfig)))
    attempt = AttemptId(uuid4(), 1)
    pods = AttemptPods(cluster, plan, attempt)
    try:
        for tenant in plan.tenants:
            harness.api().create_namespaced_pod("default", tenant_pod(plan, attempt, tenant))
        for tenant in plan.tenants:
            pods.await_running(tenant.name)
            eventually(lambda name=tenant.name: b"busy" in pods.log(name), "the tenant is busy")
        if with_collector:
            cluster.create_config_map(programs_config_map(plan, attempt, pod_programs()))
            harness.api().create_namespaced_pod("default", collector_pod(plan, attempt))
        yield pods
    finally:
        remove_run(cluster, str(attempt.run_id))


def failed_checks(plan, observations):
    """Return the (check, verdict) pairs of the evidence checks that do not hold."""
    findings = judge(plan.tenants, observations)
    return {(each.check, each.outcome.verdict) for each in findings} - {
        (each.check, "holds") for each in findings
    }


def cpu_samples(collector, tenant):
    """Return the tenant's samples that include its CPU use."""
    batches = [collector.fetch(file) for file in collector.call("seal")["files"]]
    samples = [json.loads(line) for batch in batches for line in batch.splitlines()]
    tenant_samples = [each["values"] for each in samples if each["tenant"] == tenant]
    return [each for each in tenant_samples if "cpu_used_cores" in each]


def test_quotas_throttle_and_the_evidence_and_the_collector_show_it(harness, catalogue):
    plan = plan_of(catalogue, "cpu_quota", share=[0.1, 0.2])
    with deployed(harness, plan, with_collector=True) as pods:
        observations = pods.observe(pod_programs()["cpu_state.sh"])
        if harness.node.limits_gap:
            assert {check for check, _ in failed_checks(plan, observations)} == {
                "cpu_limit",
                "memory_limit",
            }
            return
        with pods.agent(COLLECTOR) as collector:
            eventually(
                lambda: len(cpu_samples(collector, "tenant-2")) >= SAMPLES, "it has samples", 2
            )
            samples = [cpu_samples(collector, tenant.name) for tenant in plan.tenants]

    assert failed_checks(plan, observations) == set()
    assert failed_checks(plan_of(catalogue, "cpu_quota", share=[0.2, 0.1]), observations) == {
        ("cpu_limit", "violated"),
        ("memory_limit", "violated"),
    }
    for quota_cores, tenant_samples in zip([0.2, 0.4], samples, strict=True):
        # A busy host can keep a tenant under its quota, but nothing lifts it above.
        assert 0 < mean(each["cpu_used_cores"] for each in tenant_samples) < quota_cores * 1.15
        assert HELD_MIB < tenant_samples[-1]["memory_used_mib"] < HELD_MIB + 30


def test_pinned_tenants_stay_on_their_cores_when_other_pods_come_and_go(harness, catalogue):
    plan = plan_of(catalogue, "cpu_partition")
    with deployed(harness, plan) as pods:
        # A change to a cpuset can make the kernel forget its processes' own affinities.
        harness.output_of("passer-by", ["true"], limits={"cpu": "100m", "memory": "64Mi"})
        observations = pods.observe(pod_programs()["cpu_state.sh"])
        last_cores = [pods.execute(each.name, ["cat", "/proc/1/stat"]) for each in plan.tenants]

    assert failed_checks(plan, observations) == set()
    assert [stat.split()[38] for stat in last_cores] == ["0", "1"]
    assert failed_checks(plan_of(catalogue, "cpu_shared"), observations) == {("cores", "violated")}
