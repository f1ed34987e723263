"""The pods that run our own programs: the collector, the load generator and an MPS daemon."""

import json
from collections.abc import Mapping, Sequence

from cotenant.benchmark.deploy.aiperf_config import cpu_request, tokenizer_configs
from cotenant.benchmark.deploy.model_access import (
    host_volumes,
    hub_access,
    lies_in,
    tokenizer_volumes,
    tokenizers,
)
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.config.devices import HOST_DEVICE
from cotenant.config.expressions import merge
from cotenant.config.job_plans import PodPlan
from cotenant.config.site import GIVES_EVERY_GPU
from cotenant.config.templates import Runtime, Volume
from cotenant.kube.naming import (
    COLLECTOR,
    CONTAINER,
    HOSTNAME_LABEL,
    LOAD,
    MPS,
    ROLE_LABEL,
    WATCHER,
    AttemptId,
)
from cotenant.kube.pods import (
    Manifest,
    base_container,
    base_pod,
    env_patch,
    with_container,
    with_volume,
)
from cotenant.kube.programs import (
    PROGRAMS_DIR,
    WORK_DIR,
    pod_programs,
    program_files,
    with_programs,
)

AGENT_PORT = 8710
SAMPLE_PERIOD_S = 1.0
AIPERF = Runtime(image="nvcr.io/nvidia/ai-dynamo/aiperf:0.13.0", program="python3")
PYTHON = Runtime(image="python:3.12.11-slim", program="python3")
# On the node. One will do, since a node has one run at a time.
MPS_PIPE_DIR = "/run/cotenant-mps"
# Where HAMi is installed, its webhook would hand every pod that asks for a GPU to its scheduler.
PAST_HAMI = {"metadata": {"labels": {"hami.io/webhook": "ignore"}}}
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
# The ResourceClaimTemplate that a site with `gpu_access: dra` keeps in its namespace.
ADMIN_CLAIM = "cotenant-gpus"
DRA_CLASS = "gpu.nvidia.com"
_CDI_KIND = "runtime.nvidia.com/gpu"
# The toolkit's management kind has this one device, and none for a single GPU.
_NRI_ANNOTATION = {f"nvidia.cdi.k8s.io/container.{CONTAINER}": "management.nvidia.com/gpu=all"}
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def collector_pod(plan: RunPlan, attempt: AttemptId, host_pid: bool = True) -> Manifest:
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


def load_pod(plan: RunPlan, attempt: AttemptId, elsewhere: bool = False) -> Manifest:
    """One pod for all tenants' AIPerf processes, so that they share a clock and a gate."""
    with_host_paths = not elsewhere or load_needs_host_paths(plan)
    volumes = [*(host_volumes(plan) if with_host_paths else []), *tokenizer_volumes(plan)]
    settings = {"cores": plan.site.load_cores, "tokenizers": tokenizer_configs(plan)}
    pod = agent_pod(plan, attempt, LOAD, "load_agent.py", settings, volumes)
    pod = with_container(pod, hub_access(plan, volumes, *tokenizers(plan)))
    sized = {"requests": {"cpu": cpu_request(plan)}}
    own = {"resources": plan.site.resources.get("load", {})}
    pod = with_container(pod, {"resources": sized}, own)
    if elsewhere:
        ours = pod["spec"]["nodeSelector"][HOSTNAME_LABEL]
        pod["spec"] |= {"nodeSelector": plan.site.load_node_selector, "affinity": _avoiding(ours)}
    return pod


def load_needs_host_paths(plan: RunPlan) -> bool:
    needed = (*tokenizers(plan), plan.runtime("aiperf", AIPERF).program)
    return any(lies_in(path, volume) for path in needed for volume in host_volumes(plan))


def mps_pod(plan: RunPlan, attempt: AttemptId) -> Manifest:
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


def with_gpus(plan: PodPlan, pod: Manifest, visible: str, capabilities: str | None) -> Manifest:
    """Give a pod GPUs in the site's own way, past every device plugin, so that it books no share.

    `visible` is `all`, or the UUIDs of GPUs or MIG instances with commas between them. With
    `capabilities` of None, the image's own NVIDIA_DRIVER_CAPABILITIES stay in force.
    """
    site = plan.site
    env = {VISIBLE_DEVICES: visible}
    if site.gpu_access in ("cdi", "cdi_sys_admin"):
        # The toolkit builds devices of this kind on the spot, so they need no plugin's CDI file.
        names = [name if "=" in name else f"{_CDI_KIND}={name}" for name in visible.split(",")]
        env = {VISIBLE_DEVICES: ",".join(names)}
    elif site.gpu_access in GIVES_EVERY_GPU:
        env = {VISIBLE_DEVICES: "void"}
        env |= {} if visible == "all" else {"CUDA_VISIBLE_DEVICES": visible}
    env |= {"NVIDIA_DRIVER_CAPABILITIES": capabilities} if capabilities else {}
    pod = _with_variables(pod, env)

    if site.gpu_access in ("variable_sys_admin", "cdi_sys_admin"):
        pod = with_container(pod, {"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}})
    elif site.gpu_access == "nri":
        pod = merge(pod, {"metadata": {"annotations": _NRI_ANNOTATION}})
    elif site.gpu_access == "dra":
        claim = {"name": ADMIN_CLAIM, "resourceClaimTemplateName": ADMIN_CLAIM}
        pod = with_container(pod, {"resources": {"claims": [{"name": ADMIN_CLAIM}]}})
        pod = merge(pod, {"spec": {"resourceClaims": [claim]}})
    elif site.gpu_access == "privileged":
        assert site.driver_folder
        pod = _with_host_driver(pod, site.driver_folder)
    runtime = {"runtimeClassName": site.runtime_class} if site.runtime_class else {}
    return merge(pod, PAST_HAMI, {"spec": runtime})


def admin_claim_template(namespace: str) -> Manifest:
    """Return the template of the claim by which a pod gets every GPU and reserves none."""
    request = {"deviceClassName": DRA_CLASS, "allocationMode": "All", "adminAccess": True}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": ADMIN_CLAIM, "namespace": namespace},
        "spec": {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": request}]}}},
    }


def _with_host_driver(pod: Manifest, folder: Volume) -> Manifest:
    """Make a pod privileged, which gives it the device files, and mount the driver's files."""
    source = {"hostPath": {"path": folder.host_path, "type": "Directory"}}
    mount = {"name": "driver", "mountPath": folder.path, "readOnly": True}
    pod = with_container(pod, {"securityContext": {"privileged": True}, "volumeMounts": [mount]})
    pod = merge(pod, {"spec": {"volumes": [{"name": "driver", **source}]}})
    if pod["metadata"]["labels"][ROLE_LABEL] == "tenant":
        # An engine's image looks in /usr/local/nvidia already, and needs the rest of its own paths.
        return pod
    own = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    paths = {
        "PATH": [own.get("PATH", _USUAL_PATH), f"{folder.path}/bin"],
        "LD_LIBRARY_PATH": [own.get("LD_LIBRARY_PATH"), f"{folder.path}/lib64"],
    }
    return _with_variables(
        pod, {name: ":".join(filter(None, each)) for name, each in paths.items()}
    )


def _with_variables(pod: Manifest, variables: dict[str, str]) -> Manifest:
    """Set a container's variables, in place of any that it has under the same names."""
    [container] = pod["spec"]["containers"]
    kept = [each for each in container["env"] if each["name"] not in variables]
    without = pod | {"spec": pod["spec"] | {"containers": [container | {"env": kept}]}}
    return with_container(without, env_patch(**variables))


def agent_pod(
    plan: PodPlan,
    attempt: AttemptId,
    part: str,
    script: str,
    settings: Manifest,
    volumes: Sequence[Volume],
) -> Manifest:
    is_load = part == LOAD
    site = plan.site
    runtime = site.runtime("aiperf", AIPERF) if is_load else site.runtime(COLLECTOR, PYTHON)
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
