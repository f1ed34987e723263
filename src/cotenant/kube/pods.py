"""What all of a run's pods have in common: their labels, their node and the site's settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cotenant.config.expressions import merge
from cotenant.config.job_plans import PodPlan
from cotenant.config.site import Role, Site
from cotenant.config.templates import Volume
from cotenant.kube.naming import (
    CONTAINER,
    HELD_TAINT,
    HOSTNAME_LABEL,
    NODE_LABEL,
    PART_LABEL,
    ROLE_LABEL,
    AttemptId,
)

Manifest = dict[str, Any]

# The same in every mode, and highest for the load generator: were it kept waiting for a core,
# its delay would be measured as the server's. A heavy load raises its request (`load_size.py`).
CPU_REQUESTS: dict[str, dict[Role, str]] = {
    "cpu": {"tenant": "50m", "collector": "50m", "load": "500m"},
    "gpu": {"tenant": "1", "collector": "50m", "load": "2"},
}
# On a GPU, a server that is killed in the middle of a kernel can take its MPS neighbours along.
_GRACE_S = {"cpu": 5, "gpu": 30}
# OpenShift would give each pod the strictest SCC that admits it, so that an engine would run as
# root in one mode and under a random user id in another.
_ONE_SCC = {"openshift.io/required-scc": "privileged"}
# These keep Karpenter and the cluster autoscaler from removing a node while the pod runs there.
_NOT_EVICTABLE = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}


def base_container(
    plan: PodPlan, role: Role, image: str, command: Sequence[str], env: Mapping[str, str]
) -> Manifest:
    requests = {"requests": {"cpu": CPU_REQUESTS[plan.site.device.kind][role]}}
    return {
        "name": CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": [_literal(word) for word in command],
        "env": [
            {"name": name, "value": _literal(value)}
            for name, value in {**plan.site.env, **env}.items()
        ],
        "resources": merge(requests, plan.site.resources.get(role, {})),  # type: ignore[arg-type]
    }


def base_pod(
    plan: PodPlan,
    attempt: AttemptId,
    part: str,
    role: str,
    container: Manifest,
    volumes: Sequence[Volume],
) -> Manifest:
    site = plan.site
    mounts = [
        {"name": f"host-{index}", "mountPath": volume.path, "readOnly": volume.read_only}
        for index, volume in enumerate(volumes)
    ]
    held = {"key": HELD_TAINT, "operator": "Equal", "value": site.node, "effect": "NoSchedule"}
    optional = {
        "tolerations": [
            *(each.model_dump(exclude_none=True) for each in site.tolerations),
            *([held] if plan.on_gpu else []),
        ],
        "imagePullSecrets": [{"name": name} for name in site.image_pull_secrets],
    }
    # A tenant stays as its mode's template has it. The collector beside it keeps its node.
    marks = {} if role == "tenant" else {"annotations": dict(_NOT_EVICTABLE)}
    if site.platform == "openshift":
        marks = merge(marks, {"annotations": dict(_ONE_SCC)})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata(plan, attempt, part, role) | marks,
        "spec": {
            # Not `nodeName`, which would bypass the schedulers that some modes rely on.
            "nodeSelector": {HOSTNAME_LABEL: site.node, **site.node_selector},
            "restartPolicy": "Never",
            "activeDeadlineSeconds": plan.time_limit_s,
            "terminationGracePeriodSeconds": _GRACE_S[plan.site.device.kind],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            **{key: value for key, value in optional.items() if value},
            "containers": [container | {"volumeMounts": mounts}],
            "volumes": [
                {"name": f"host-{index}", **_source(volume)} for index, volume in enumerate(volumes)
            ],
        },
    }


def metadata(plan: PodPlan, attempt: AttemptId, part: str, role: str) -> Manifest:
    return {
        "name": attempt.name(part),
        "namespace": plan.site.namespace,
        "labels": {
            "app.kubernetes.io/managed-by": "cotenant",
            NODE_LABEL: plan.site.node,
            ROLE_LABEL: role,
            PART_LABEL: part,
            **attempt.labels,
        },
    }


def with_container(pod: Manifest, *patches: Mapping[str, Any]) -> Manifest:
    [container] = pod["spec"]["containers"]
    return pod | {"spec": pod["spec"] | {"containers": [merge(container, *patches)]}}


def with_volume(pod: Manifest, name: str, path: str, source: Manifest) -> Manifest:
    mounted = with_container(pod, {"volumeMounts": [{"name": name, "mountPath": path}]})
    return merge(mounted, {"spec": {"volumes": [{"name": name, **source}]}})


def without_site_env(pod: Manifest, site: Site) -> Manifest:
    """For callers that store a pod of a plan which has not been `withheld`."""
    [container] = pod["spec"]["containers"]
    withheld = {"value": "(the site's)"}
    env = [
        each | withheld if each["name"] in site.env else each for each in container.get("env", [])
    ]
    return pod | {"spec": pod["spec"] | {"containers": [container | {"env": env}]}}


def env_patch(**variables: str) -> Manifest:
    return {"env": [{"name": name, "value": value} for name, value in variables.items()]}


def _source(volume: Volume) -> Manifest:
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim, "readOnly": volume.read_only}}
    return {"hostPath": {"path": volume.host_path, "type": "Directory"}}


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in commands and variables, unless the sign is doubled."""
    return text.replace("$", "$$")


# Makes an object on the cluster, as that part of the run.
Create = Callable[[str, Manifest], None]


def host_volumes(plan: PodPlan) -> list[Volume]:
    return [Volume.model_construct(path=path, host_path=path) for path in plan.site.host_paths]
