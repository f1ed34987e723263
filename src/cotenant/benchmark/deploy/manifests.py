"""Builds the manifests of a run's tenants as plain data, without a cluster."""

from cotenant.benchmark.deploy.agent_pods import MPS_PIPE_DIR
from cotenant.benchmark.deploy.model_access import hub_access, server_volumes
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.benchmark.plan.serving import version_in_tag
from cotenant.benchmark.plan.tenant_plan import Tenant, fill_words
from cotenant.config.expressions import fill, merge
from cotenant.kube.gpu_access import BYPASS_HAMI, VISIBLE_DEVICES, with_gpus
from cotenant.kube.naming import AttemptId, frontend_of
from cotenant.kube.pods import (
    Manifest,
    base_container,
    base_pod,
    env_patch,
    metadata,
    with_container,
    with_volume,
)
from cotenant.kube.programs import PROBE, PROBE_REPORT, with_programs

# These are left out of an operator's pod templates. A Deployment's pods may have neither of the
# first two. Dynamo's pods find each other through the Kubernetes API, with the token of a service
# account that its operator creates for them.
_NOT_FOR_OPERATORS = ("restartPolicy", "activeDeadlineSeconds", "automountServiceAccountToken")


def tenant_objects(
    plan: RunPlan, attempt: AttemptId, tenant: Tenant, mps: Manifest | None = None
) -> list[Manifest]:
    """Return every object to create for a tenant, in order.

    The last is its pod, or the custom object from which an operator creates its pods.
    """
    tenant_metadata = metadata(plan, attempt, tenant.name, "tenant")
    shared = shared_objects(plan, attempt, tenant)
    pod = tenant_pod(plan, attempt, tenant, mps)
    if not (operator := plan.engine.operator):
        return [*shared, pod]
    names = {
        "worker": _pod_template(pod),
        "frontend": _pod_template(frontend_pod(plan, attempt, tenant)),
        "uses_mps": tenant.checks("mps_client"),
        "image_version": version_in_tag(pod["spec"]["containers"][0]["image"]),
        "default_image_version": version_in_tag(plan.engine.runtime.image),
    }
    return [
        *shared,
        fill(operator.object, names, f"engine {plan.engine.name}") | {"metadata": tenant_metadata},
    ]


def shared_objects(plan: RunPlan, attempt: AttemptId, tenant: Tenant) -> list[Manifest]:
    """Return the objects that a device's first tenant creates for all of them, such as a claim."""
    tenant_metadata = metadata(plan, attempt, tenant.name, "tenant")
    return [merge({"metadata": tenant_metadata}, each) for each in tenant.objects]


def tenant_pod(
    plan: RunPlan, attempt: AttemptId, tenant: Tenant, mps: Manifest | None = None
) -> Manifest:
    """Return the pod of a tenant's model server, with its mode's patches applied.

    `mps` is what the run's own MPS daemon, once started, has set up for this tenant.
    """
    plan, command = plan.for_tenant_at(tenant.index), tenant.command
    if plan.on_gpu:
        # The memory cap is tested before the engine starts, since afterwards the GPU is too full
        # for a refusal to prove a cap.
        try_mib = tenant.grant.allocation_to_try_mib(plan.site.device)
        command = ["python3", PROBE, "start", PROBE_REPORT, str(try_mib), "--", *command]
    pod = _server_pod(plan, attempt, tenant.name, command, tenant.env)
    pod = with_volume(pod, "marker", attempt.marker(tenant.name), {"emptyDir": {}})
    if not plan.engine.operator:
        pod = with_container(pod, {"ports": [{"name": "http", "containerPort": plan.engine.port}]})
    if plan.on_gpu:
        pod = with_programs(pod, attempt)
        if plan.node.plugin != "hami":
            pod = merge(pod, BYPASS_HAMI)
    if plan.mode.mps_daemon:
        pod = _as_mps_client(pod, mps or {"pipe_dir": MPS_PIPE_DIR})
    pod = with_container(pod, _with_amounts_as_text(tenant.container))
    if visible := named_gpus(plan, tenant):
        pod = with_gpus(plan, pod, visible, None)
    return merge(pod, tenant.pod)


def named_gpus(plan: RunPlan, tenant: Tenant) -> str | None:
    """Return the UUIDs by which a mode attaches a tenant's GPU itself, without a device plugin.

    A mode names them in NVIDIA_VISIBLE_DEVICES, and `with_gpus` turns that into the site's way.
    """
    values = {each["name"]: each.get("value") for each in tenant.container.get("env", [])}
    visible = str(values.get(VISIBLE_DEVICES))
    return visible if visible.startswith(("GPU-", "MIG-")) and plan.node.plugin != "hami" else None


def frontend_pod(plan: RunPlan, attempt: AttemptId, tenant: Tenant) -> Manifest:
    """Return the pod that takes a tenant's requests, for an engine that an operator runs."""
    plan = plan.for_tenant_at(tenant.index)
    assert plan.engine.operator
    names, source = {"port": plan.engine.port}, f"engine {plan.engine.name}"
    words = fill_words(plan.engine.operator.frontend_args, names, source)
    command = [plan.engine_runtime.program, *map(str, words)]
    # Its image would otherwise be given every GPU, where NVIDIA's runtime is the default.
    env = {VISIBLE_DEVICES: "void"}
    return _server_pod(plan, attempt, frontend_of(tenant.name), command, env)


def _server_pod(
    plan: RunPlan, attempt: AttemptId, part: str, command: list[str], env: dict[str, str]
) -> Manifest:
    volumes = server_volumes(plan)
    container = base_container(plan, "tenant", plan.engine_runtime.image, command, env)
    # These come first, so that a workload's own variables win.
    hub = hub_access(plan, volumes, plan.files.model, plan.files.tokenizer)
    container["env"][:0] = hub.get("env", [])
    return base_pod(plan, attempt, part, "tenant", container, volumes)


def _as_mps_client(pod: Manifest, mps: Manifest) -> Manifest:
    folder = mps["pipe_dir"]
    partition = {"CUDA_MPS_SM_PARTITION": mps["partition"]} if mps.get("partition") else {}
    pod = with_volume(pod, "mps", folder, {"hostPath": {"path": folder, "type": "Directory"}})
    return with_container(pod, env_patch(CUDA_MPS_PIPE_DIRECTORY=folder, **partition))


def _with_amounts_as_text(container: Manifest) -> Manifest:
    """Turn resource amounts into strings, since the Python client refuses numbers."""
    amounts = {
        kind: {name: str(amount) for name, amount in listed.items()}
        for kind, listed in container.get("resources", {}).items()
        if kind in ("limits", "requests")
    }
    return merge(container, {"resources": amounts})


def _pod_template(pod: Manifest) -> Manifest:
    """Turn a pod into the pod template that an operator's custom object takes."""
    # The container needs `args` of its own, or the operator's default ones would follow the
    # command.
    command = pod["spec"]["containers"][0]["command"]
    container = pod["spec"]["containers"][0] | {"command": command[:1], "args": command[1:]}
    pod = pod | {"spec": pod["spec"] | {"containers": [container]}}
    return {
        "metadata": {k: v for k, v in pod["metadata"].items() if k in ("labels", "annotations")},
        "spec": {key: value for key, value in pod["spec"].items() if key not in _NOT_FOR_OPERATORS},
    }
