"""`doctor --site`: which modes a site can run, what each lacks, and what a study would change."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from uuid import uuid4

from cotenant.cluster.agent_pods import MPS_PIPE_DIR
from cotenant.cluster.api import Cluster
from cotenant.cluster.gpu_pods import foreign_gpu_pods
from cotenant.cluster.lease import NodeLease
from cotenant.cluster.naming import HELD_TAINT, Attempt
from cotenant.cluster.node_facts import RESTORE_ANNOTATION
from cotenant.cluster.placement import why_load_stays, why_no_host_pid
from cotenant.cluster.preflight import all_objects, plan_gaps, planned_switch, site_problems
from cotenant.cluster.rbac import missing_rights
from cotenant.cluster.trial_pods import FoundGpu, gpu_problems, trial_server, try_load_pod
from cotenant.errors import CotenantError
from cotenant.spec.arms import Arm
from cotenant.spec.catalogue import Catalogue
from cotenant.spec.outline import outline_study
from cotenant.spec.plan import RunPlan, plan_run
from cotenant.spec.site import Site
from cotenant.stack.local_doctor import Diagnosis
from cotenant.stack.power_doctor import site_meters


class _Tried(NamedTuple):
    name: str
    plan: RunPlan | None
    gaps: Sequence[str]


def diagnose_site(
    catalogue: Catalogue,
    given: Mapping[str, Any],
    connect: Callable[[Site], Cluster],
    start_pods: bool,
) -> Iterator[Diagnosis]:
    """For the study that `given` describes. It changes nothing but its two trial pods."""
    outline = outline_study(catalogue, given)
    site = catalogue.get(Site, outline.params.site)
    cluster = connect(site)
    if lacking := list(missing_rights(cluster, site)):
        fix = f"apply the output of: cotenant rbac --site {site.name}"
        yield Diagnosis("rights", "failed", f"it may not {', '.join(lacking)}; {fix}")
        return
    yield Diagnosis("rights", "ok", "all that a run needs")
    if problems := site_problems(cluster, site):
        yield Diagnosis("cluster", "failed", "; ".join(problems))
        return
    yield Diagnosis("cluster", "ok", f"Kubernetes {cluster.versions()['kubernetes']}, node Ready")

    def try_arm(arm: Arm) -> _Tried:
        try:
            plan = plan_run(catalogue, arm.mode.name, outline.conf(catalogue, arm))
            return _Tried(arm.name, plan, plan_gaps(connect(plan.site), plan))
        except CotenantError as error:
            return _Tried(arm.name, None, [str(error)])

    with ThreadPoolExecutor(4) as pool:
        tried = list(pool.map(try_arm, outline.arms))
    ready = {each.name: each.plan for each in tried if each.plan and not each.gaps}
    plans = [each.plan for each in tried if each.plan]
    yield from _neighbours(cluster, site)
    if here := next((plan for plan in plans if plan.site.name == site.name), None):
        yield from _own_pods(cluster, here, start_pods)
    for name, _, gaps in tried:
        result = "ok" if not gaps else "warning" if ready else "failed"
        yield Diagnosis(
            f"mode {name}", result, f"not ready: {'; '.join(gaps)}" if gaps else "ready"
        )
    yield Diagnosis("meters", "info", site_meters(site))
    yield from _changes(ready, connect)
    for image in _images(plans):
        yield Diagnosis("image", "info", image)


def _neighbours(cluster: Cluster, site: Site) -> Iterator[Diagnosis]:
    if site.device.kind == "gpu":
        if pods := foreign_gpu_pods(cluster, site.node):
            yield Diagnosis("in use", "failed", f"a run would refuse the node: {', '.join(pods)}")
        else:
            yield Diagnosis("in use", "ok", "no other pod uses the node's GPUs")


def _own_pods(cluster: Cluster, plan: RunPlan, start_pods: bool) -> Iterator[Diagnosis]:
    if barred := why_no_host_pid(cluster, plan, Attempt(uuid4(), 1)):
        yield Diagnosis("collector", "warning", f"device-level metrics only: {barred}")
    else:
        yield Diagnosis("collector", "ok", "hostPID is allowed, so use is mapped to tenants")
    owner = NodeLease(cluster, plan.site.node, "", "").owner()
    if owner or not start_pods:
        why = f"{owner} is measuring on the node" if owner else "no pod was started"
        yield Diagnosis("load", "warning", f"not tried: {why}")
        return
    stays = why_load_stays(cluster, plan)
    try:
        with trial_server(cluster, plan) as server:
            if plan.on_gpu:
                yield _compare_gpus(plan.site, server.gpus)
            reached = try_load_pod(cluster, plan, not stays, server.address)
    except CotenantError as error:
        yield Diagnosis("load", "failed", f"a load pod cannot reach a server: {error}")
        return
    where = f"; it stays on the device's node, since {stays}" if stays else ""
    yield Diagnosis("load", "ok", f"{reached} reaches port {plan.engine.port} of a server{where}")


def _compare_gpus(site: Site, found: Sequence[FoundGpu]) -> Diagnosis:
    if problems := gpu_problems(site, found):
        return Diagnosis("GPUs", "failed", "; ".join(problems))
    return Diagnosis("GPUs", "ok", f"{len(found)} x {found[0].product}, idle, as the site lists")


def _changes(
    ready: Mapping[str, RunPlan], connect: Callable[[Site], Cluster]
) -> Iterator[Diagnosis]:
    for node in dict.fromkeys(plan.site.node for plan in ready.values() if plan.on_gpu):
        fence = f"the taint {HELD_TAINT}:NoSchedule and the annotation {RESTORE_ANNOTATION}"
        yield Diagnosis("change", "info", f"every run gives {node} {fence} until it ends")
    for name, plan in ready.items():
        if plan.on_gpu and (changes := planned_switch(connect(plan.site), plan).changes):
            labels = ", ".join(map(str, changes))
            yield Diagnosis("change", "info", f"{name} sets {labels} and back, each time cordoned")
        if plan.mode.mps_daemon:
            yield Diagnosis("change", "info", f"{name} runs an MPS daemon, in {MPS_PIPE_DIR}")


def _images(plans: Sequence[RunPlan]) -> list[str]:
    objects = [each for plan in plans for each in all_objects(plan, Attempt(uuid4(), 1))]
    pods = [each for each in objects if each["kind"] == "Pod"]
    return sorted({container["image"] for pod in pods for container in pod["spec"]["containers"]})
