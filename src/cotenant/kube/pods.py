"""Builds what all of cotenant's pods have in common: labels, node and the site's settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cotenant.config.expressions import merge
from cotenant.config.job_plans import PodPlan
from cotenant.config.site import Role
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

# The default CPU requests, by kind of device and role. They are the same in every mode, and highest
# for the load generator: if it had to wait for a core, its delay would be measured as the server's.
# A heavy load raises its request (see `benchmark/deploy/aiperf_config.py`).
CPU_REQUESTS: dict[str, dict[Role, str]] = {
    "cpu": {"tenant": "50m", "collector": "50m", "load": "500m"},
    "gpu": {"tenant": "1", "collector": "50m", "load": "2"},
}
# On a GPU, a server that is killed in the middle of a kernel can take its MPS neighbours along.
_GRACE_S = {"cpu": 5, "gpu": 30}
# OpenShift would give each pod the strictest SCC that admits it, so that an engine would run as
# root in one mode and under a random user id in another.
_REQUIRED_SCC = {"openshift.io/required-scc": "privileged"}
# These keep Karpenter and the cluster autoscaler from removing a node while the pod runs there.
_NOT_EVICTABLE = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}

# A function that creates an object on the cluster, given the part's name and the manifest.
Create = Callable[[str, Manifest], None]


def base_container(
    plan: PodPlan, role: Role, image: str, command: Sequence[str], env: Mapping[str, str]
) -> Manifest:
    """Return a container with the site's variables, and its resources for this role."""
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
    """Return a pod with one container, sent to the site's node and limited to the plan's time."""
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
    # A tenant stays as its mode's template has it. The collector beside it keeps the node from
    # being scaled down.
    annotations = {} if role == "tenant" else {"annotations": dict(_NOT_EVICTABLE)}
    if site.platform == "openshift":
        annotations = merge(annotations, {"annotations": dict(_REQUIRED_SCC)})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata(plan, attempt, part, role) | annotations,
        "spec": {
            # A selector is used because `nodeName` would bypass the schedulers that some modes rely
            # on.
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
    """Return the name, namespace and labels of the object for one part of an attempt."""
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
    """Return the pod with the patches merged into its only container."""
    [container] = pod["spec"]["containers"]
    return pod | {"spec": pod["spec"] | {"containers": [merge(container, *patches)]}}


def with_volume(pod: Manifest, name: str, path: str, source: Manifest) -> Manifest:
    """Return the pod with one more volume, mounted at `path`."""
    mounted = with_container(pod, {"volumeMounts": [{"name": name, "mountPath": path}]})
    return merge(mounted, {"spec": {"volumes": [{"name": name, **source}]}})


def env_patch(**variables: str) -> Manifest:
    """Return a patch for `with_container` that adds these variables."""
    return {"env": [{"name": name, "value": value} for name, value in variables.items()]}


def _source(volume: Volume) -> Manifest:
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim, "readOnly": volume.read_only}}
    return {"hostPath": {"path": volume.host_path, "type": "Directory"}}


def _literal(text: str) -> str:
    """Double each `$`, since Kubernetes would expand `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")


def host_volumes(plan: PodPlan) -> list[Volume]:
    """Return the site's `host_paths` as volumes, each mounted read-only at the same path."""
    return [Volume.model_construct(path=path, host_path=path) for path in plan.site.host_paths]
