"""The pods that run our own programs: the collector, the load generator and an MPS daemon."""

import json
from collections.abc import Sequence

from cotenant.cluster.aiperf_config import tokenizer_configs
from cotenant.cluster.model_access import (
    host_volumes,
    hub_access,
    lies_in,
    tokenizer_volumes,
    tokenizers,
)
from cotenant.cluster.naming import COLLECTOR, HOSTNAME_LABEL, LOAD, MPS, WATCHER, Attempt
from cotenant.cluster.pod_base import (
    Manifest,
    base_container,
    base_pod,
    env_patch,
    with_container,
    with_volume,
)
from cotenant.cluster.programs import PROGRAMS_DIR, WORK_DIR, with_programs
from cotenant.spec.devices import HOST_DEVICE
from cotenant.spec.expressions import merge
from cotenant.spec.node_jobs import PodPlan
from cotenant.spec.plan import RunPlan
from cotenant.spec.templates import Runtime, Volume

AGENT_PORT = 8710
SAMPLE_PERIOD_S = 1.0
AIPERF = Runtime(image="nvcr.io/nvidia/ai-dynamo/aiperf:0.13.0", program="python3")
PYTHON = Runtime(image="python:3.12.11-slim", program="python3")
# On the node. One will do, since a node has one run at a time.
MPS_PIPE_DIR = "/run/cotenant-mps"
# Where HAMi is installed, its webhook would hand every pod that asks for a GPU to its scheduler.
PAST_HAMI = {"metadata": {"labels": {"hami.io/webhook": "ignore"}}}


def collector_pod(plan: RunPlan, attempt: Attempt, host_pid: bool = True) -> Manifest:
    """It watches the tenants from outside, where no sharing layer can alter what it reads."""
    device = plan.site.device
    markers = {each.name: attempt.marker(each.name) for each in plan.tenants if host_pid}
    cpu = {"device": HOST_DEVICE if plan.on_gpu else device.name, "cores": device.cores}
    settings: Manifest = {
        "period_s": SAMPLE_PERIOD_S,
        "sources": {"cpu": cpu | {"markers": markers}},
    }
    if plan.on_gpu:
        settings["sources"] |= _gpu_sources(plan, markers)
        settings["gpus"] = {"markers": markers, "host_pid": host_pid}
    pod = agent_pod(plan, attempt, COLLECTOR, "collector.py", settings, host_volumes(plan))
    if plan.on_gpu:
        pod = with_gpus(plan, pod, "all", "utility")
    if not host_pid:
        return pod
    return merge(with_container(pod, plan.mode.collector), {"spec": {"hostPID": True}})


def load_pod(plan: RunPlan, attempt: Attempt, elsewhere: bool = False) -> Manifest:
    """One pod for all tenants' AIPerf processes, so that they share a clock and a gate."""
    with_host_paths = not elsewhere or load_needs_host_paths(plan)
    volumes = [*(host_volumes(plan) if with_host_paths else []), *tokenizer_volumes(plan)]
    settings = {"cores": plan.site.load_cores, "tokenizers": tokenizer_configs(plan)}
    pod = agent_pod(plan, attempt, LOAD, "load_agent.py", settings, volumes)
    pod = with_container(pod, hub_access(plan, volumes, *tokenizers(plan)))
    if elsewhere:
        ours = pod["spec"]["nodeSelector"][HOSTNAME_LABEL]
        pod["spec"] |= {"nodeSelector": plan.site.load_node_selector, "affinity": _avoiding(ours)}
    return pod


def load_needs_host_paths(plan: RunPlan) -> bool:
    needed = (*tokenizers(plan), plan.runtime("aiperf", AIPERF).program)
    return any(lies_in(path, volume) for path in needed for volume in host_volumes(plan))


def mps_pod(plan: RunPlan, attempt: Attempt) -> Manifest:
    assert plan.mode.mps_daemon
    devices = plan.devices
    gpus = [
        {
            "uuid": device.uuid,
            "tenants": [
                {
                    "name": tenant.name,
                    "thread_pct": tenant.grant.thread_pct,
                    "memory_limit_mib": tenant.grant.memory_limit_mib,
                    "chunks": tenant.grant.sm_chunks,
                }
                for tenant in plan.tenants
                if tenant.slot == slot
            ],
        }
        for slot, device in enumerate(devices)
    ]
    settings = {"version": plan.mode.mps_daemon.version, "pipe_dir": MPS_PIPE_DIR, "gpus": gpus}
    pod = agent_pod(plan, attempt, MPS, "mps_daemon.py", settings, host_volumes(plan))
    pipes = {"hostPath": {"path": MPS_PIPE_DIR, "type": "DirectoryOrCreate"}}
    pod = with_volume(pod, "mps", MPS_PIPE_DIR, pipes)
    # `compute` brings the MPS programs in from the driver.
    pod = with_gpus(plan, pod, ",".join(str(each.uuid) for each in devices), "compute,utility")
    return merge(pod, {"spec": {"hostPID": True, "hostIPC": True}})


def _gpu_sources(plan: RunPlan, markers: dict[str, str]) -> Manifest:
    telemetry = plan.site.telemetry
    names = {"devices": {device.uuid: device.name for device in plan.possible_devices}}
    if not telemetry.dcgm_url:
        return {"nvml": names | {"markers": markers, "period_s": 1 / telemetry.rate_hz}}
    # dcgm-exporter knows nothing of processes, so those still come from NVML.
    by_tenant = {"nvml": names | {"markers": markers, "device_rows": False}} if markers else {}
    return {"dcgm": names | {"url": telemetry.dcgm_url}, **by_tenant}


def with_gpus(plan: PodPlan, pod: Manifest, visible: str, capabilities: str) -> Manifest:
    """Past every device plugin, so that the pod takes no tenant's share."""
    env = env_patch(NVIDIA_VISIBLE_DEVICES=visible, NVIDIA_DRIVER_CAPABILITIES=capabilities)
    runtime = {"runtimeClassName": plan.site.runtime_class} if plan.site.runtime_class else {}
    return merge(with_container(pod, env), PAST_HAMI, {"spec": runtime})


def agent_pod(
    plan: RunPlan,
    attempt: Attempt,
    part: str,
    script: str,
    settings: Manifest,
    volumes: Sequence[Volume],
) -> Manifest:
    is_load = part == LOAD
    runtime = plan.runtime("aiperf", AIPERF) if is_load else plan.runtime(COLLECTOR, PYTHON)
    command = agent_command(runtime, script, settings)
    env = {"HOME": WORK_DIR, "PYTHONUNBUFFERED": "1"}
    container = base_container(
        plan, "load" if part in (LOAD, WATCHER) else "collector", runtime.image, command, env
    )
    return with_programs(base_pod(plan, attempt, part, part, container, volumes), attempt)


def agent_command(runtime: Runtime, script: str, settings: Manifest) -> list[str]:
    argument = json.dumps({"port": AGENT_PORT, "folder": f"{WORK_DIR}/out", **settings})
    return [runtime.program, f"{PROGRAMS_DIR}/{script}", argument]


def _avoiding(hostname: str) -> Manifest:
    other = {"key": HOSTNAME_LABEL, "operator": "NotIn", "values": [hostname]}
    no_gpu = {"key": "nvidia.com/gpu.count", "operator": "DoesNotExist"}
    return {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchExpressions": [other]}]
            },
            "preferredDuringSchedulingIgnoredDuringExecution": [
                {"weight": 100, "preference": {"matchExpressions": [no_gpu]}}
            ],
        }
    }
