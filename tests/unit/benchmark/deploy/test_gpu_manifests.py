"""The manifests of GPU runs: each mode's tenants, the load pod and the collector."""

import json

import pytest
import yaml

from cotenant.benchmark.deploy.manifests import collector_pod, load_pod, tenant_objects
from cotenant.benchmark.deploy.preflight import all_objects
from cotenant.common.paths import bundled_dir
from cotenant.kube.agents import pod_programs, programs_config_map
from tests.support.builders import ATTEMPT, gpu_plan, gpu_variants
from tests.support.load_agent import aiperf_configs

EXAMPLE = yaml.safe_load((bundled_dir() / "include/templates/sites/example-gpu.yaml").read_text())


def first_pod(plan):
    return tenant_objects(plan, ATTEMPT, plan.tenants[0])[-1]


def container(pod):
    return pod["spec"]["containers"][0]


def env(pod):
    return {
        each["name"]: each.get("value", each.get("valueFrom")) for each in container(pod)["env"]
    }


def test_hami_gets_its_limits_its_gpu_and_a_policy_that_binds_a_lone_tenant_too():
    pod = first_pod(gpu_plan("hami", core_limit=True))
    limits = {"nvidia.com/gpu": "1", "nvidia.com/gpumem": "20480"}
    assert container(pod)["resources"]["limits"] == limits | {"nvidia.com/gpucores": "50"}
    assert pod["metadata"]["annotations"] == {
        "nvidia.com/use-gpuuuid": EXAMPLE["devices"][0]["uuid"]
    }
    assert env(pod)["GPU_CORE_UTILIZATION_POLICY"] == "force"
    assert "nodeName" not in pod["spec"]
    assert container(first_pod(gpu_plan("hami", core_limit=False)))["resources"]["limits"] == limits


def test_hamis_webhook_is_kept_off_every_other_modes_tenants():
    hooked = {
        mode
        for mode, options in gpu_variants()
        if first_pod(gpu_plan(mode, **options))["metadata"]["labels"].get("hami.io/webhook")
        != "ignore"
    }
    assert hooked == {"hami"}


def test_load_is_generated_in_the_same_way_for_every_mode():
    plans = [gpu_plan(mode, **options) for mode, options in gpu_variants()]
    specs = [load_pod(plan, ATTEMPT, elsewhere=True)["spec"] for plan in plans]
    assert len({json.dumps(spec | {"activeDeadlineSeconds": 0}) for spec in specs}) == 1
    assert "example-gpu-node" in json.dumps(specs[0]["affinity"])
    assert specs[0]["nodeSelector"] == {}
    assert not any("hostPath" in volume for volume in specs[0]["volumes"])


def test_the_sites_settings_reach_every_pod(own_templates):
    site = EXAMPLE | {"image_pull_secrets": ["mirror"], "node_selector": {"pool": "lab"}}
    site["runtimes"] = {name: {"image": f"m/{name}:1"} for name in ("vllm", "aiperf", "collector")}
    own_templates("sites/mine.yaml", yaml.safe_dump(site))
    pods = all_objects(gpu_plan("mps", site="mine"), ATTEMPT)
    assert len(pods) == 5
    for pod in pods:
        assert container(pod)["image"].startswith("m/")
        assert pod["spec"]["imagePullSecrets"] == [{"name": "mirror"}]
        assert pod["spec"]["nodeSelector"]["pool"] == "lab"
        assert [each["key"] for each in pod["spec"]["tolerations"]] == [
            "nvidia.com/gpu",
            "cotenant/held",
        ]


def test_a_hub_model_is_pinned_and_cached_and_its_token_stays_in_its_secret():
    pod = first_pod(gpu_plan("exclusive"))
    command = container(pod)["command"]
    assert command[command.index("--revision") + 1] == "1cfa9a7208912126459214e8b04321603b3df60c"
    assert env(pod)["HF_TOKEN"] == {"secretKeyRef": {"name": "hub-token", "key": "HF_TOKEN"}}
    [mount] = [
        each for each in container(pod)["volumeMounts"] if each["mountPath"] == env(pod)["HF_HOME"]
    ]
    claim = {
        "name": mount["name"],
        "persistentVolumeClaim": {"claimName": "model-cache", "readOnly": False},
    }
    assert claim in pod["spec"]["volumes"]


def test_pods_that_download_from_the_hub_report_nothing_to_it():
    plan = gpu_plan("exclusive")
    for pod in (first_pod(plan), load_pod(plan, ATTEMPT)):
        variables = [tuple(each.values()) for each in container(pod)["env"]]
        assert variables.count(("HF_HUB_DISABLE_TELEMETRY", "1")) == 1


def test_a_private_model_on_a_volume_needs_one_file_and_no_hub(own_templates):
    own_templates(
        "workloads/awq.yaml",
        """{description: d, engine: vllm, model: /m/awq, tokenizer: /m/tok, weights_mib: 5000,
        volumes: [{claim: models, path: /m}], args: [--quantization, awq], context_tokens: 4096,
        kv_bytes_per_token: 131072, startup_limit_s: 600, input_tokens: 512, output_tokens: 64}""",
    )
    plan = gpu_plan("mig", model="awq")
    assert container(first_pod(plan))["command"][-2:] == ["--quantization", "awq"]
    for pod in (first_pod(plan), load_pod(plan, ATTEMPT)):
        assert not {"HF_HOME", "HF_TOKEN"} & set(env(pod))
        assert "/m" in [each["mountPath"] for each in container(pod)["volumeMounts"]]


def test_dynamos_worker_has_the_share_and_its_frontend_has_no_gpu():
    graph = first_pod(gpu_plan("fractions", engine="dynamo"))
    frontend, worker = (each["podTemplate"] for each in graph["spec"]["components"])
    assert worker["metadata"]["annotations"]["gpu-fraction"] == "0.5"
    assert "annotations" not in frontend["metadata"]
    assert container(frontend)["args"][:2] == ["-m", "dynamo.frontend"]
    assert env(frontend)["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert not {"restartPolicy", "activeDeadlineSeconds"} & {*worker["spec"], *frontend["spec"]}


def test_tenants_of_one_gpu_share_one_claim():
    plan = gpu_plan("dra", gpus=2)
    objects = [each for tenant in plan.tenants for each in tenant_objects(plan, ATTEMPT, tenant)]
    assert [each["kind"] for each in objects] == ["ResourceClaim", "Pod", "Pod"] * 2
    for claim, *pods in (objects[:3], objects[3:]):
        assert {pod["spec"]["resourceClaims"][0]["resourceClaimName"] for pod in pods} == {
            claim["metadata"]["name"]
        }
    assert objects[0]["metadata"]["name"] != objects[3]["metadata"]["name"]


def test_the_collector_takes_no_share_and_can_read_dcgm_instead(own_templates):
    own_templates(
        "sites/d.yaml",
        yaml.safe_dump(EXAMPLE | {"telemetry": {"dcgm_url": "http://d:9400/metrics"}}),
    )
    pod = collector_pod(gpu_plan("hami", site="d"), ATTEMPT)
    sources = json.loads(container(pod)["command"][-1])["sources"]
    assert (sources["dcgm"]["url"], sources["nvml"]["device_rows"]) == (
        "http://d:9400/metrics",
        False,
    )
    assert "limits" not in container(pod)["resources"]
    limited = collector_pod(gpu_plan("mig"), ATTEMPT, host_pid=False)
    assert not {"hostPID", "securityContext"} & {*limited["spec"], *container(limited)}


def test_the_programs_fit_in_a_config_map_with_the_nvml_binding():
    config_map = programs_config_map(gpu_plan(), ATTEMPT, pod_programs(with_nvml=True))
    assert "def nvmlInit" in config_map["data"]["pynvml.py"]
    assert len(json.dumps(config_map)) < 2**20


@pytest.mark.parametrize(("level", "warmup", "requests"), [(2, 2, 40), (8, 8, 40), (32, 16, 160)])
def test_the_standard_suite_sends_the_studys_counts_and_forces_no_length(level, warmup, requests):
    plan = gpu_plan("hami", suite="standard", concurrency=[level])
    config = aiperf_configs(plan)[3]["benchmark"]
    assert [(each["requests"], each["concurrency"]) for each in config["phases"]] == [
        (warmup, level // 2),
        (requests, level // 2),
    ]
    assert config["dataset"]["prompts"] == {"isl": 2048, "osl": 256}
    assert config["endpoint"]["extra"] == {}
