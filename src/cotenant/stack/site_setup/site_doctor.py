"""The checks of `doctor --site`: which modes a site can run, and what a study would change."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from uuid import uuid4

from cotenant.benchmark.deploy.agent_pods import MPS_PIPE_DIR
from cotenant.benchmark.deploy.preflight import all_objects, plan_gaps, planned_switch
from cotenant.benchmark.deploy.scheduling import why_no_host_pid
from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.common.errors import CotenantError
from cotenant.config.catalogue import Catalogue
from cotenant.config.site import Site
from cotenant.kube.client import Cluster
from cotenant.kube.naming import HELD_TAINT, AttemptId
from cotenant.kube.node.facts import (
    RESTORE_ANNOTATION,
    existing_node,
    foreign_gpu_pods,
    site_problems,
)
from cotenant.kube.node.platforms import recognise
from cotenant.kube.rbac import missing_rights
from cotenant.stack.site_setup.local_doctor import Diagnosis, site_meters
from cotenant.stack.site_setup.site_trials import SiteTrials, Verdict
from cotenant.study.plan.arms import PlannedArm
from cotenant.study.plan.build import outline_study


class _CheckedArm(NamedTuple):
    """A configuration, with its plan if it could be planned, and what the site lacks for it."""

    name: str
    plan: RunPlan | None
    gaps: Sequence[str]


def diagnose_site(
    catalogue: Catalogue,
    given: Mapping[str, Any],
    connect: Callable[[Site], Cluster],
    start_pods: bool,
    say: Callable[[str], None] = lambda _: None,
) -> Iterator[Diagnosis]:
    """Check a site for the study that `given` describes, and `say` which pods are started.

    It changes nothing on the node. A mode is ready only if a trial tenant has shown that.
    """
    outline = outline_study(catalogue, given)
    site = catalogue.get(Site, outline.params.site)
    cluster = connect(site)
    if lacking := list(missing_rights(cluster, site)):
        fix = f"apply the output of: cotenant rbac --site {site.name}"
        yield Diagnosis("rights", "failed", f"it may not {', '.join(lacking)}; {fix}")
        return
    yield Diagnosis("rights", "ok", "all that a run needs")
    if site.awaits_node:
        try:
            site = catalogue.located_site(site.name)
        except CotenantError as error:
            yield Diagnosis("node", "failed", str(error))
            return
        yield Diagnosis("node", "ok", f"the site's labels choose {site.node} now")
    if problems := site_problems(cluster, site):
        yield Diagnosis("cluster", "failed", "; ".join(problems))
        return
    yield Diagnosis("cluster", "ok", f"Kubernetes {cluster.versions()['kubernetes']}, node Ready")
    if site.device.kind == "gpu":
        yield _platform(cluster, site)

    def check_arm(arm: PlannedArm) -> _CheckedArm:
        try:
            plan = plan_run(catalogue, arm.mode.name, outline.conf(catalogue, arm))
            return _CheckedArm(arm.name, plan, plan_gaps(connect(plan.site), plan))
        except CotenantError as error:
            return _CheckedArm(arm.name, None, [str(error)])

    with ThreadPoolExecutor(4) as pool:
        checked = list(pool.map(check_arm, outline.arms))
    plans = [each.plan for each in checked if each.plan]
    candidates = {each.name: each.plan for each in checked if each.plan and not each.gaps}
    verdicts = {each.name: Verdict("not ready", "; ".join(each.gaps)) for each in checked}
    yield from _neighbours(cluster, site)
    for name, first in {plan.site.name: plan for plan in reversed(plans)}.items():
        here = {arm: plan for arm, plan in candidates.items() if plan.site.name == name}
        with SiteTrials.on(connect(first.site), first.site, start_pods, say) as trials:
            rows = [
                _collector(connect(first.site), first),
                *trials.check_site(first, here.values()),
            ]
            verdicts |= {arm: trials.mode(arm, plan) for arm, plan in here.items()}
        yield from rows if name == site.name else ()
    yield from _modes(verdicts)
    yield from _study(outline.arms, verdicts)
    yield Diagnosis("meters", "info", site_meters(site))
    possible = {arm: plan for arm, plan in candidates.items() if verdicts[arm].state != "not ready"}
    yield from _changes(possible, connect)
    for image in _images(plans):
        yield Diagnosis("image", "info", image)


def _platform(cluster: Cluster, site: Site) -> Diagnosis:
    """Return the row that names the node's platform, with a warning if the site disagrees."""
    found = recognise(existing_node(cluster, site.node), cluster.pods_on(site.node))
    if found.platform == "openshift" and site.platform != "openshift":
        fix = "set `platform: openshift` in the site, so that its rights include an SCC"
        return Diagnosis("platform", "warning", f"{found}; {fix}")
    return Diagnosis("platform", "info", f"{found}; the site has gpu_access: {site.gpu_access}")


def _neighbours(cluster: Cluster, site: Site) -> Iterator[Diagnosis]:
    """Yield a row that says whether other pods use the node's GPUs."""
    if site.device.kind == "gpu":
        if pods := foreign_gpu_pods(cluster, site.node):
            yield Diagnosis("in use", "failed", f"a run would refuse the node: {', '.join(pods)}")
        else:
            yield Diagnosis("in use", "ok", "no other pod uses the node's GPUs")


def _collector(cluster: Cluster, plan: RunPlan) -> Diagnosis:
    """Return the row that says whether the collector can map GPU use to tenants."""
    if refusal := why_no_host_pid(cluster, plan, AttemptId(uuid4(), 1)):
        return Diagnosis("collector", "warning", f"device-level metrics only: {refusal}")
    return Diagnosis("collector", "ok", "hostPID is allowed, so use is mapped to tenants")


def _modes(verdicts: Mapping[str, Verdict]) -> Iterator[Diagnosis]:
    """Yield each mode's verdict, and then what the trials of the ready modes showed."""
    any_may_run = any(each.state != "not ready" for each in verdicts.values())
    results = {"not tried": "info", "not ready": "warning" if any_may_run else "failed"}
    for name, (state, reason) in verdicts.items():
        if state == "ready":
            yield Diagnosis(f"mode {name}", "ok", state)
        else:
            yield Diagnosis(f"mode {name}", results[state], f"{state}: {reason}")
    for name, (state, reason) in verdicts.items():
        if state == "ready":
            yield Diagnosis("trial", "info", f"{name}: {reason}")


def _study(arms: Sequence[PlannedArm], verdicts: Mapping[str, Verdict]) -> Iterator[Diagnosis]:
    """Yield a warning if a mode that was asked for by name would stop the study or fail in it."""
    possible = [arm for arm in arms if verdicts[arm.name].state != "not ready"]
    running = {arm.origin.name for arm in possible}
    named = dict.fromkeys(arm.origin.name for arm in arms if not arm.optional)
    if possible and (lacking := [name for name in named if name not in running]):
        advice = f"compare_modes cannot finish with {', '.join(lacking)}. Follow the advice above"
        if all(arm.origin.name == arm.mode.name for arm in arms):
            modes = ", ".join(dict.fromkeys(arm.mode.name for arm in possible))
            advice += f", or compare the rest: --set 'modes=[{modes}]'"
        yield Diagnosis("study", "warning", advice)


def _changes(
    ready: Mapping[str, RunPlan], connect: Callable[[Site], Cluster]
) -> Iterator[Diagnosis]:
    """Yield a row for each change that these runs would make to their nodes."""
    for node in dict.fromkeys(plan.site.node for plan in ready.values() if plan.on_gpu):
        fence = f"the taint {HELD_TAINT}:NoSchedule and the annotation {RESTORE_ANNOTATION}"
        yield Diagnosis("change", "info", f"every run gives {node} {fence} until it ends")
    for name, plan in ready.items():
        if plan.on_gpu and (changes := planned_switch(connect(plan.site), plan).changes):
            labels = ", ".join(map(str, changes))
            undone = "Each run changes that back, and cordons the node during both changes"
            yield Diagnosis("change", "info", f"{name} sets {labels}. {undone}")
        if plan.mode.mps_daemon:
            yield Diagnosis("change", "info", f"{name} runs an MPS daemon, in {MPS_PIPE_DIR}")


def _images(plans: Sequence[RunPlan]) -> list[str]:
    """Return every container image that these runs would pull."""
    objects = [each for plan in plans for each in all_objects(plan, AttemptId(uuid4(), 1))]
    pods = [each for each in objects if each["kind"] == "Pod"]
    return sorted({container["image"] for pod in pods for container in pod["spec"]["containers"]})
