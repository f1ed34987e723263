"""The manifests of CPU runs, and what all of a run's pods have in common."""

import json

import pytest

from cotenant.benchmark.deploy.manifests import collector_pod, load_pod, tenant_pod
from cotenant.kube.pods import AttemptId
from tests.support.builders import ATTEMPT, plan
from tests.support.load_agent import aiperf_configs

MODES = ["cpu_exclusive", "cpu_shared", "cpu_quota", "cpu_partition"]


def all_pods(run_plan, attempt=ATTEMPT):
    tenants = [tenant_pod(run_plan, attempt, tenant) for tenant in run_plan.tenants]
    return [*tenants, collector_pod(run_plan, attempt), load_pod(run_plan, attempt)]


@pytest.mark.parametrize("mode", MODES)
def test_every_pod_has_a_deadline_the_runs_labels_no_sidecar_and_no_token(mode):
    for pod in all_pods(plan(mode)):
        assert pod["spec"]["activeDeadlineSeconds"] > 0
        assert ATTEMPT.labels.items() <= pod["metadata"]["labels"].items()
        assert len(pod["spec"]["containers"]) == 1
        assert pod["spec"]["automountServiceAccountToken"] is False


def test_a_new_attempt_shares_no_name_with_the_last():
    names = [
        pod["metadata"]["name"]
        for number in (1, 2)
        for pod in all_pods(plan(), AttemptId(ATTEMPT.run_id, number))
    ]
    assert len(set(names)) == len(names) == 8


def test_load_is_generated_in_the_same_way_for_every_mode():
    pods = [load_pod(plan(mode), ATTEMPT) for mode in MODES]
    assert len({json.dumps(pod["spec"] | {"activeDeadlineSeconds": 0}) for pod in pods}) == 1


@pytest.mark.parametrize("mode", MODES)
def test_the_prefix_cache_is_off_and_the_devices_kv_cache_is_the_same(mode):
    commands = [tenant.command for tenant in plan(mode).tenants]
    assert all("--no-cache-prompt" in command for command in commands)
    assert sum(int(command[command.index("--ctx-size") + 1]) for command in commands) == 4 * 160


def test_a_workloads_text_reaches_the_server_as_text(own_templates):
    text = "$(HOME) {{ 7 * 7 }}\n  privileged: true"
    workload = {
        "description": "d",
        "model": "/m.gguf",
        "tokenizer": "/t",
        "engine": "llamacpp",
        "weights_mib": 1,
        "context_tokens": 999,
    }
    workload |= {
        "startup_limit_s": 9,
        "input_tokens": 8,
        "output_tokens": 8,
        "args": [text],
        "env": {"A": text},
    }
    own_templates("workloads/mine.yaml", json.dumps(workload))
    run_plan = plan(model="mine")
    [container] = tenant_pod(run_plan, ATTEMPT, run_plan.tenants[0])["spec"]["containers"]
    assert container["command"][-1] == container["env"][-1]["value"] == f"${text}"


def test_a_level_is_split_among_tenants_and_outlasts_its_slowest_request():
    run_plan = plan(concurrency=[2, 5], trials=2)
    configs = [aiperf_configs(run_plan)[index]["benchmark"] for index in (0, 1)]
    measured = [config["phases"][1:] for config in configs]
    assert [[phase["concurrency"] for phase in phases] for phases in measured] == [
        [1, 3, 1, 3],
        [1, 2, 1, 2],
    ]
    assert all(phase["grace_period"] > configs[0]["endpoint"]["timeout"] for phase in measured[0])
