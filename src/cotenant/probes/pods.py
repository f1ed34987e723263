"""The pods of a probe.

Which of the nodes that a site allows can take a probe.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cotenant.config.expressions import merge
from cotenant.config.job_plans import PodPlan
from cotenant.config.site import Site
from cotenant.config.templates import Volume
from cotenant.kube.client import Cluster
from cotenant.kube.gpu_access import with_gpus
from cotenant.kube.naming import HELD_TAINT, HOSTNAME_LABEL, AttemptId
from cotenant.kube.node.facts import is_ready
from cotenant.kube.pods import Manifest, base_container, base_pod, with_container, with_volume
from cotenant.kube.programs import WORK_DIR, with_programs
from cotenant.probes.addons import Addon
from cotenant.probes.probe_plan import SCRATCH_DIR, PlannedProbe, ProbePod
from cotenant.probes.runner import WINDING_UP_S, RunnerConfig

PROBE_ROLE = "probe"


class Place(NamedTuple):
    node: str
    selector: Mapping[str, str] = {}


@dataclass(frozen=True)
class _OnNode:
    site: Site
    on_gpu: bool
    time_limit_s: int


def part_of(planned: PlannedProbe, pod: ProbePod) -> str:
    """A probe's name may be too long for a label, or hold signs that a pod's name cannot."""
    name = planned.name
    if not re.fullmatch(r"[a-z0-9-]{1,16}", name):
        digest = hashlib.sha256(name.encode()).hexdigest()[:6]
        name = f"{re.sub(r'[^a-z0-9]', '-', name[:10])}-{digest}"
    return f"{PROBE_ROLE}-{name}-{pod.name}"


def probe_pod(
    plan: PodPlan,
    attempt: AttemptId,
    planned: PlannedProbe,
    pod: ProbePod,
    runner: RunnerConfig,
    place: Place,
) -> Manifest:
    seen = _OnNode(_site_for(plan.site, planned, pod, place.node), plan.on_gpu, plan.time_limit_s)
    site, env = seen.site, {"HOME": WORK_DIR, **runner.env}
    container = base_container(seen, "collector", str(planned.image_of(pod)), runner.command, env)
    volumes = [Volume.model_construct(path=path, host_path=path) for path in site.host_paths]
    uses_scratch = "scratch" in planned.probe.needs and not pod.measured
    volumes += [planned.scratch] if uses_scratch and planned.scratch else []
    made = base_pod(seen, attempt, part_of(planned, pod), PROBE_ROLE, container, volumes)
    made = with_programs(made, attempt)
    if uses_scratch and not planned.scratch:
        made = with_volume(made, "scratch", SCRATCH_DIR, {"emptyDir": {}})
    for index, addon in enumerate(each for each in pod.addons if each.is_volume):
        made = _with_addon(made, f"addon-{index}", addon)
    if "gpu" in planned.probe.needs:
        device = site.devices[planned.pods.index(pod) % len(site.devices)]
        made = with_gpus(seen, made, str(device.uuid), "compute,utility")
    own: Manifest = {
        "terminationGracePeriodSeconds": WINDING_UP_S,
        "nodeSelector": dict(place.selector),
    }
    if "host_pid" in planned.probe.needs:
        own["hostPID"] = True
    if place.node != plan.site.node:
        # Its hostname label need not be its name.
        del made["spec"]["nodeSelector"][HOSTNAME_LABEL]
        own["affinity"] = _named(place.node)
    return merge(made, {"spec": own})


def _site_for(site: Site, planned: PlannedProbe, pod: ProbePod, node: str) -> Site:
    # The collector's limits would be what stress-ng measures.
    changes: Manifest = {"resources": {"collector": site.probes.resources}}
    if node != site.node:
        changes |= {"node": node, "node_selector": {}, "host_paths": []}
    if planned.takes_commands(pod):
        # A command could print them into a log that analysts read.
        changes["env"] = {}
    return site.model_copy(update=changes)


def _with_addon(pod: Manifest, name: str, addon: Addon) -> Manifest:
    read_only = not (addon.writable or addon.addon == "volume_empty")
    sources: dict[str, Manifest] = {
        "volume_empty": {"emptyDir": {}},
        "volume_claim": {
            "persistentVolumeClaim": {"claimName": addon.source, "readOnly": read_only}
        },
        "volume_host_path": {"hostPath": {"path": addon.source, "type": "Directory"}},
        "volume_config_map": {"configMap": {"name": addon.source}},
        "volume_secret": {"secret": {"secretName": addon.source}},
    }
    mount = {"name": name, "mountPath": addon.path, "readOnly": read_only}
    mounted = with_container(pod, {"volumeMounts": [mount]})
    return merge(mounted, {"spec": {"volumes": [{"name": name, **sources[addon.addon]}]}})


def _named(node: str) -> Manifest:
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}
        }
    }


def unfit_nodes(
    cluster: Cluster, site: Site, nodes: Sequence[str], selector: Mapping[str, str]
) -> dict[str, str]:
    """Each with the reason."""
    found = ((name, _why_unfit(cluster.node(name), site, selector)) for name in nodes)
    return {name: why for name, why in found if why}


def _why_unfit(node: Manifest | None, site: Site, selector: Mapping[str, str]) -> str | None:
    if node is None:
        return "is not in the cluster"
    labels = node["metadata"].get("labels", {})
    if lacking := [f"{key}={value}" for key, value in selector.items() if labels.get(key) != value]:
        return f"lacks the label {lacking[0]}"
    # Whoever holds the site's own node may have fenced it, and preflight looks again.
    if node["metadata"]["name"] == site.node:
        return None
    if not is_ready(node):
        return "is not Ready"
    for taint in node.get("spec", {}).get("taints", []):
        is_passing = taint["key"] == HELD_TAINT or taint["effect"] == "PreferNoSchedule"
        if not (is_passing or any(each.tolerates(taint) for each in site.tolerations)):
            return f"has the taint {taint['key']}, which the site does not tolerate"
    return None
