"""Builds a run's agent pods: the collector, the load generator and an MPS daemon."""

from collections.abc import Mapping

from cotenant.benchmark.deploy.aiperf_config import cpu_request, tokenizer_configs
from cotenant.benchmark.deploy.model_access import (
    hub_access,
    lies_in,
    tokenizer_volumes,
    tokenizers,
)
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.config.devices import HOST_DEVICE
from cotenant.config.expressions import merge
from cotenant.kube.agents import AIPERF, agent_pod
from cotenant.kube.gpu_access import (
    with_gpus,
)
from cotenant.kube.naming import (
    COLLECTOR,
    HOSTNAME_LABEL,
    LOAD,
    MPS,
    AttemptId,
)
from cotenant.kube.pods import (
    Manifest,
    host_volumes,
    with_container,
    with_volume,
)
from cotenant.kube.programs import (
    pod_programs,
    program_files,
)

SAMPLE_PERIOD_S = 1.0
# This folder is on the node. One is enough, since a node has one run at a time.
MPS_PIPE_DIR = "/run/cotenant-mps"


def collector_pod(plan: RunPlan, attempt: AttemptId, host_pid: bool = True) -> Manifest:
    """Return the pod that samples the devices and the tenants' processes.

    It watches from outside the tenants, where no sharing layer can alter what it reads. Without
    `host_pid` it sees only whole devices.
    """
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


def load_pod(plan: RunPlan, attempt: AttemptId, elsewhere: bool = False) -> Manifest:
    """Return the pod that runs every tenant's AIPerf, so that they share a clock and a start.

    With `elsewhere`, it is sent to a node other than the tenants'.
    """
    with_host_paths = not elsewhere or load_needs_host_paths(plan)
    volumes = [*(host_volumes(plan) if with_host_paths else []), *tokenizer_volumes(plan)]
    settings = {"cores": plan.site.load_cores, "tokenizers": tokenizer_configs(plan)}
    pod = agent_pod(plan, attempt, LOAD, "load_agent.py", settings, volumes)
    pod = with_container(pod, hub_access(plan, volumes, *tokenizers(plan)))
    sized = {"requests": {"cpu": cpu_request(plan)}}
    of_site = {"resources": plan.site.resources.get("load", {})}
    pod = with_container(pod, {"resources": sized}, of_site)
    if elsewhere:
        tenants_node = pod["spec"]["nodeSelector"][HOSTNAME_LABEL]
        pod["spec"] |= {
            "nodeSelector": plan.site.load_node_selector,
            "affinity": _affinity_avoiding(tenants_node),
        }
    return pod


def load_needs_host_paths(plan: RunPlan) -> bool:
    """Tell whether a tokenizer or AIPerf's program lies in one of the site's `host_paths`."""
    needed = (*tokenizers(plan), plan.runtime("aiperf", AIPERF).program)
    return any(lies_in(path, volume) for path in needed for volume in host_volumes(plan))


def mps_pod(plan: RunPlan, attempt: AttemptId) -> Manifest:
    """Return the pod that runs the run's own MPS daemon, with each tenant's limits."""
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
    """Return the collector's settings for its sources of GPU samples: NVML, or dcgm-exporter."""
    telemetry = plan.site.telemetry
    names = {"devices": {device.uuid: device.name for device in plan.possible_devices}}
    if not telemetry.dcgm_url:
        return {"nvml": names | {"markers": markers, "period_s": 1 / telemetry.rate_hz}}
    # dcgm-exporter knows nothing of processes, so those still come from NVML.
    by_tenant = {"nvml": names | {"markers": markers, "device_rows": False}} if markers else {}
    return {"dcgm": names | {"url": telemetry.dcgm_url}, **by_tenant}


def _affinity_avoiding(hostname: str) -> Manifest:
    """Return an affinity for any Linux node but this one, preferably one without GPUs."""
    other = {"key": HOSTNAME_LABEL, "operator": "NotIn", "values": [hostname]}
    no_windows = {"key": "kubernetes.io/os", "operator": "NotIn", "values": ["windows"]}
    no_gpu = {"key": "nvidia.com/gpu.count", "operator": "DoesNotExist"}
    return {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {
                "nodeSelectorTerms": [{"matchExpressions": [other, no_windows]}]
            },
            "preferredDuringSchedulingIgnoredDuringExecution": [
                {"weight": 100, "preference": {"matchExpressions": [no_gpu]}}
            ],
        }
    }


def programs_of_run(plan: RunPlan, programs: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the programs that a benchmark run may start, out of `programs` or today's.

    The others are left out because the programs' hashes decide whether two runs were set up
    alike. A study's frozen programs have only file names, so renaming a file of `power/` or
    `probes/` would change the hashes of an unfinished study's remaining runs.
    """
    folders = ["power"] if plan.watchers else ["power", "probes"]
    unused = {path.name for folder in folders for path in program_files(folder)}
    programs = programs or pod_programs(with_nvml=plan.on_gpu)
    return {name: text for name, text in programs.items() if name not in unused}
