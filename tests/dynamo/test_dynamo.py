"""Runs Dynamo's real frontend and its mocker as tenants, on the real node with stand-in GPUs.

The pods come from cotenant's manifests. They find each other through the Kubernetes API, with no
etcd and no NATS.
"""

import json
import os
from dataclasses import replace
from uuid import uuid4

import pytest
import yaml

from cotenant.benchmark.deploy.deployment import AttemptPods
from cotenant.benchmark.deploy.manifests import programs_of_run, tenant_objects
from cotenant.benchmark.plan.build import plan_run
from cotenant.common.errors import CotenantError
from cotenant.kube.agents import programs_config_map
from cotenant.kube.cleanup import remove_run
from cotenant.kube.pods import AttemptId
from cotenant.stack.node import LocalNode
from tests.dynamo.software import write_image_python
from tests.dynamo.stand_in_operator import dynamo_operator
from tests.gpu.profiles import EVERY_STACK
from tests.gpu.stand_in import GpuNode
from tests.support.gpu_stack import TINY, GpuStack

pytestmark = pytest.mark.long
MOCKED = TINY | {"site": "dynamo", "model": "mocked", "engine": "dynamo"}
# On this node no label states the driver's version, so it must be read from NVML.
UNLABELLED = replace(EVERY_STACK, has_feature_discovery=False)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dynamo")
    node = LocalNode(folder / "node")
    try:
        node.start()
        with GpuNode(node, folder / "stand-in", profile=UNLABELLED) as gpu:
            stack = GpuStack(folder / "home", node, gpu)
            try:
                stack.set_up_as_a_user_would()
                program = write_image_python(gpu.driver.folder, gpu.engine_wrapper)
                runtimes = stack.site["runtimes"]
                runtimes |= {"dynamo": {"image": node.image, "program": str(program)}}
                stack.copy_site("dynamo", runtimes=runtimes)
                stack.copy_template("suites/quick", "brief", fault_baseline_s=1, fault_watch_s=2)
                _write_workload(stack)
                python = runtimes["collector"]["program"]
                with dynamo_operator(node, python, stack.site["host_paths"]):
                    yield stack
            finally:
                stack.command("down")
    finally:
        node.stop()


def _write_workload(stack):
    """Write the workload `mocked`. The mocker needs only a model's configuration and tokenizer."""
    workloads = stack.home / "templates/workloads"
    tiny = yaml.safe_load((workloads / "tiny.yaml").read_text())
    changes = {"model": "/models", "engine": "dynamo", "args": [], "env": {}}
    (workloads / "mocked.yaml").write_text(yaml.safe_dump(tiny | changes))


def test_without_its_token_dynamo_cannot_start(stack):
    """Show that Dynamo needs the service account token that cotenant's manifests mount."""
    plan, attempt = plan_run(stack.catalogue, "exclusive", MOCKED), AttemptId(uuid4(), 1)
    [graph] = tenant_objects(plan, attempt, plan.tenants[0])
    for component in graph["spec"]["components"]:
        component["podTemplate"]["spec"]["automountServiceAccountToken"] = False
    try:
        stack.cluster.create(programs_config_map(plan, attempt, programs_of_run(plan)))
        stack.cluster.create(graph)
        with pytest.raises(CotenantError, match=r"(?s)tenant-1.* failed: .*Kubernetes client"):
            AttemptPods(stack.cluster, plan, attempt).await_ready("tenant-1")
    finally:
        remove_run(stack.cluster, str(attempt.run_id), plan)


def test_a_run_measures_two_tenants_and_injects_a_fault(stack):
    faults = {"faults": ["oom"], "victims": ["server"], "fault_trials": 1}
    conf = MOCKED | {"suite": "brief", "output_tokens": 16, "duration_s": 5} | faults
    run = stack.trigger("bench_native_pair", **conf)
    assert run.ending() == "success", run.stored()[0]["failure"]

    [point] = run.stored("points")
    assert (point["verified"], point["failed_requests"]) == (True, 0)
    requests = run.stored("requests")
    assert {row["tenant"] for row in requests} == {"tenant-1", "tenant-2"}
    assert {row["output_tokens"] for row in requests} == {16}
    [neighbour] = [row for row in run.stored("fault_neighbours") if row["role"] != "canary"]
    assert (neighbour["neighbour"], neighbour["survived"]) == ("tenant-1", True)

    versions = run.stored()[0]["versions"]
    # The mocker's environment has no vLLM, so the version program ends in a traceback.
    assert versions["engine"] == "unknown"
    assert versions["engine_tuning"] == "--max-num-batched-tokens 2048"
    logs = {row["name"] for row in run.stored("artifacts")}
    assert {"logs/tenant-1.log", "logs/tenant-1-frontend.log"} <= logs
    assert stack.leftovers() == []


def doctor(stack, site, model):
    settings = [f"model={model}", "engine=dynamo", "modes=[exclusive]"]
    options = [word for each in settings for word in ("--set", each)]
    done = stack.command("doctor", "--site", site, "--format", "json", *options, expect=1)
    return {row["check"]: f"{row['result']}: {row['detail']}" for row in json.loads(done.stdout)}


def test_an_old_driver_is_named_by_doctor_and_stops_a_run_before_its_tenants(stack):
    runtimes = stack.site["runtimes"]
    runtimes = runtimes | {"dynamo": runtimes["dynamo"] | {"min_driver": 700}}
    stack.copy_site("old-driver", runtimes=runtimes)
    gap = f"needs NVIDIA's driver 700 or later, and the node has {stack.gpu.driver.version}"
    assert gap in doctor(stack, "old-driver", "mocked")["mode exclusive"]
    run = stack.trigger("bench_exclusive", **MOCKED | {"site": "old-driver"})
    assert run.ending() == "failed"
    assert gap in run.stored()[0]["failure"]
    assert run.tasks()["deploy_tenants"] == "upstream_failed"
    assert stack.leftovers() == []


@pytest.mark.skipif(os.geteuid() != 0, reason="a rootless node has only one user")
def test_doctor_finds_that_dynamos_user_cannot_write_to_roots_cache(stack, tmp_path):
    tmp_path.chmod(0o755)
    stack.copy_site("cached", hub={"cache": {"host_path": str(tmp_path)}})
    found = doctor(stack, "cached", "smollm2-135m")["model cache"]
    assert found.startswith("failed: user 1000 cannot write the model cache")
