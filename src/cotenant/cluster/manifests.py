"""Renders a run's pods as plain data. It needs no cluster and imports no Kubernetes client."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from cotenant.cluster.naming import COLLECTOR, CONTAINER, LOAD, NODE_LABEL, ROLE_LABEL, Attempt
from cotenant.paths import bundled_dir
from cotenant.spec.plan import RunPlan, Tenant
from cotenant.spec.templates import Runtime

Manifest = dict[str, Any]

AGENT_PORT = 8710
SAMPLE_PERIOD_S = 1.0
AIPERF = Runtime(image="nvcr.io/nvidia/ai-dynamo/aiperf:0.13.0", program="python3")
PYTHON = Runtime(image="python:3.12.11-slim", program="python3")

_PROGRAMS_DIR = "/opt/cotenant"
_WORK_DIR = "/var/cotenant"
# The same in every mode, and highest for the load generator: were it kept waiting for a core,
# its delay would be measured as the server's.
_CPU_REQUESTS = {"tenant": "50m", COLLECTOR: "50m", LOAD: "500m"}


def pod_programs() -> dict[str, str]:
    """The source of everything that runs inside pods, by file name."""
    folder = bundled_dir() / "include" / "collectors"
    return {path.name: path.read_text() for path in sorted(folder.iterdir()) if path.is_file()}


def programs_config_map(plan: RunPlan, attempt: Attempt, programs: Mapping[str, str]) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": _metadata(plan, attempt, "programs", "programs"),
        "immutable": True,
        "data": dict(programs),
    }


def tenant_pod(plan: RunPlan, attempt: Attempt, tenant: Tenant) -> Manifest:
    container = _container(plan, "tenant", plan.engine_runtime.image, tenant.command, tenant.env)
    own = {
        "ports": [{"name": "http", "containerPort": plan.engine.port}],
        "volumeMounts": [{"name": "marker", "mountPath": attempt.marker(tenant.name)}],
    }
    pod = _pod(plan, attempt, tenant.name, "tenant", merge(container, own, tenant.container))
    return merge(pod, {"spec": {"volumes": [{"name": "marker", "emptyDir": {}}]}}, tenant.pod)


def collector_pod(plan: RunPlan, attempt: Attempt) -> Manifest:
    device = plan.site.device
    markers = {tenant.name: attempt.marker(tenant.name) for tenant in plan.tenants}
    settings = {
        "period_s": SAMPLE_PERIOD_S,
        "sources": {"cpu": {"device": device.name, "cores": device.cores, "markers": markers}},
    }
    runtime = plan.runtime(COLLECTOR, PYTHON)
    pod = _agent_pod(plan, attempt, COLLECTOR, runtime, "collector.py", settings)
    # It watches the tenants from outside, where no sharing layer can alter what it reads.
    return merge(pod, {"spec": {"hostPID": True}})


def load_pod(plan: RunPlan, attempt: Attempt) -> Manifest:
    """One pod for all tenants' AIPerf processes, so that they share a clock and a gate."""
    runtime = plan.runtime("aiperf", AIPERF)
    return _agent_pod(
        plan, attempt, LOAD, runtime, "load_agent.py", {"cores": plan.site.load_cores}
    )


def merge(base: Manifest, *patches: Mapping[str, Any]) -> Manifest:
    """Mappings merge, lists grow, and other values are replaced."""
    merged = dict(base)
    for key, value in (item for patch in patches for item in patch.items()):
        current = merged.get(key)
        if isinstance(current, dict) and isinstance(value, dict):
            merged[key] = merge(current, value)
        elif isinstance(current, list) and isinstance(value, list):
            merged[key] = current + value
        else:
            merged[key] = value
    return merged


def _agent_pod(
    plan: RunPlan, attempt: Attempt, role: str, runtime: Runtime, script: str, settings: Manifest
) -> Manifest:
    argument = json.dumps({"port": AGENT_PORT, "folder": f"{_WORK_DIR}/out", **settings})
    command = [runtime.program, f"{_PROGRAMS_DIR}/{script}", argument]
    env = {"HOME": _WORK_DIR, "PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    mounts = [
        {"name": "programs", "mountPath": _PROGRAMS_DIR, "readOnly": True},
        {"name": "work", "mountPath": _WORK_DIR},
    ]
    volumes = [
        {"name": "programs", "configMap": {"name": attempt.name("programs")}},
        {"name": "work", "emptyDir": {}},
    ]
    container = merge(_container(plan, role, runtime.image, command, env), {"volumeMounts": mounts})
    return merge(_pod(plan, attempt, role, role, container), {"spec": {"volumes": volumes}})


def _container(
    plan: RunPlan, role: str, image: str, command: Sequence[str], env: Mapping[str, str]
) -> Manifest:
    return {
        "name": CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": [_literal(word) for word in command],
        "env": [{"name": name, "value": _literal(value)} for name, value in env.items()],
        "resources": {"requests": {"cpu": _CPU_REQUESTS[role]}},
        "volumeMounts": [
            {"name": f"host-{index}", "mountPath": path, "readOnly": True}
            for index, path in enumerate(plan.site.host_paths)
        ],
    }


def _pod(plan: RunPlan, attempt: Attempt, part: str, role: str, container: Manifest) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": _metadata(plan, attempt, part, role),
        "spec": {
            # Not `nodeName`, which would bypass the schedulers that some modes rely on.
            "nodeSelector": {"kubernetes.io/hostname": plan.site.node},
            "restartPolicy": "Never",
            "activeDeadlineSeconds": plan.time_limit_s,
            "terminationGracePeriodSeconds": 5,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "containers": [container],
            "volumes": [
                {"name": f"host-{index}", "hostPath": {"path": path, "type": "Directory"}}
                for index, path in enumerate(plan.site.host_paths)
            ],
        },
    }


def _metadata(plan: RunPlan, attempt: Attempt, part: str, role: str) -> Manifest:
    return {
        "name": attempt.name(part),
        "namespace": plan.site.namespace,
        "labels": {
            "app.kubernetes.io/managed-by": "cotenant",
            NODE_LABEL: plan.site.node,
            ROLE_LABEL: role,
            **attempt.labels,
        },
    }


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in commands and variables, unless the sign is doubled."""
    return text.replace("$", "$$")
