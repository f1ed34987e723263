"""What a site's platform rules out, as far as can be told without starting a pod."""

import re
from collections.abc import Iterator
from uuid import uuid4

from cotenant.cluster.agent_pods import ADMIN_CLAIM, admin_claim_template
from cotenant.cluster.api import Cluster
from cotenant.cluster.manifests import named_gpus
from cotenant.cluster.naming import Attempt
from cotenant.cluster.node_plugins import HAMI, VOLCANO, Daemon, daemon_pods, daemon_sets, of_plugin
from cotenant.cluster.placement import why_no_host_pid
from cotenant.spec.plan import RunPlan
from cotenant.spec.platforms import GIVES_EVERY_GPU
from cotenant.spec.site import Site

ADMIN_ACCESS_LABEL = "resource.kubernetes.io/admin-access"
# Unless they are set up otherwise, these hand a pod its GPU as a UUID in NVIDIA_VISIBLE_DEVICES.
PLUGINS_WITH_BARE_UUIDS = (HAMI, VOLCANO, "gpushare")

_HAMI_SCHEDULER = {"app.kubernetes.io/component": "hami-scheduler"}
_STRATEGY_FLAG = re.compile(r"--device-list-strategy[= ](\S+)")
_STRATEGY_SETTINGS = {
    HAMI: "devicePlugin.deviceListStrategy={} in HAMi's chart",
    VOLCANO: "DEVICE_LIST_STRATEGY={} in its DaemonSet",
}
_HAMI_UNDER_THE_OPERATOR = (
    ", with devicePlugin.nvidiaDriverRoot=/run/nvidia/driver (or / for the host's own driver), "
    "devicePlugin.nvidiaHookPath=/usr/local/nvidia/toolkit/nvidia-ctk and "
    "devicePlugin.runtimeClassName=nvidia"
)


def platform_gaps(cluster: Cluster, plan: RunPlan) -> Iterator[str]:
    """Yield what keeps a GPU run from working on the site's platform, with the remedy."""
    site = plan.site
    if site.gpu_access == "dra" and not has_admin_claim_template(cluster, site):
        yield (
            f"the namespace {site.namespace} lacks the ResourceClaimTemplate {ADMIN_CLAIM}: "
            f"create it with: cotenant discover {site.node}"
        )
    # `discover` chooses another way only where a bare UUID has failed.
    if site.gpu_access != "variable" and plan.node.plugin in PLUGINS_WITH_BARE_UUIDS:
        yield from _plugin_gaps(cluster, site, plan.node.plugin)
    if plan.node.plugin == HAMI:
        yield from _hami_scheduler_gaps(cluster, site)
    sees_other_gpus = site.gpu_access in GIVES_EVERY_GPU and len(site.devices) > 1
    if (
        sees_other_gpus
        and named_gpus(plan, plan.tenants[0])
        and (barred := why_no_host_pid(cluster, plan, Attempt(uuid4(), 1)))
    ):
        yield (
            f"with gpu_access: {site.gpu_access} a tenant can reach every GPU, so only a "
            f"collector with hostPID can show that it keeps to its own, but {barred}"
        )


def has_admin_claim_template(cluster: Cluster, site: Site) -> bool:
    template = admin_claim_template(site.namespace)
    found = cluster.objects(template["apiVersion"], template["kind"], site.namespace, {})
    return any(each["metadata"]["name"] == ADMIN_CLAIM for each in found)


def _hami_scheduler_gaps(cluster: Cluster, site: Site) -> Iterator[str]:
    """Yield why no tenant would be scheduled, if HAMi's scheduler is down.

    A dry run does not show this, since HAMi's webhook lets pods pass while it is down.
    """
    pods = [
        Daemon(
            HAMI, pod["metadata"]["namespace"], pod["metadata"]["name"], pod["spec"], site.node, pod
        )
        for pod in cluster.pods(_HAMI_SCHEDULER)
    ]
    if not pods:
        [(key, value)] = _HAMI_SCHEDULER.items()
        yield (
            f"HAMi's scheduler has no pod, so no tenant would be scheduled: see kubectl get "
            f"deployments --all-namespaces -l {key}={value}"
        )
    elif not any(each.is_ready for each in pods):
        yield (
            f"HAMi's scheduler is not ready ({pods[0].state}), so no tenant would be scheduled: "
            f"see kubectl -n {pods[0].namespace} describe pod {pods[0].name}"
        )


def _plugin_gaps(cluster: Cluster, site: Site, plugin: str) -> Iterator[str]:
    """Yield why a plugin, running or still to be started, could not serve a tenant here."""
    pods = of_plugin(daemon_pods(cluster, site.node), plugin)
    daemons = pods or of_plugin(daemon_sets(cluster, site.node), plugin)
    if not daemons:
        return
    if all(map(_passes_bare_uuids, daemons)):
        yield (
            f"the plugin {daemons[0]} gives a pod its GPU as a bare UUID in "
            "NVIDIA_VISIBLE_DEVICES, which does not work on a node with gpu_access: "
            f"{site.gpu_access}. {_remedy(site, plugin)}"
        )
    elif (
        site.gpu_access == "cdi"
        and site.runtime_class
        and not any(each.is_ready or each.pod_spec.get("runtimeClassName") for each in daemons)
    ):
        yield (
            f"the plugin {daemons[0]} has no runtime class, so under CDI it would find no "
            f"driver. Give its pods the runtimeClassName {site.runtime_class}"
        )


def _passes_bare_uuids(daemon: Daemon) -> bool:
    """Return False where the strategy cannot be read, since a trial or the run will show it."""
    flags = _STRATEGY_FLAG.findall(" ".join(daemon.words))
    strategies = ",".join(flags) or daemon.env.get("DEVICE_LIST_STRATEGY", "")
    return strategies in ("", "envvar")


def _remedy(site: Site, plugin: str) -> str:
    if site.gpu_access in ("dra", "privileged"):
        return "It needs NVIDIA's container toolkit on the node"
    if plugin not in _STRATEGY_SETTINGS:
        return (
            "It has no other way, so it needs a toolkit that obeys that variable, such as the "
            "GPU Operator's with cdi.enabled=false"
        )
    strategy = "volume-mounts" if site.gpu_access == "variable_sys_admin" else "cdi-annotations"
    others = _HAMI_UNDER_THE_OPERATOR if (plugin, site.gpu_access) == (HAMI, "cdi") else ""
    return f"Set {_STRATEGY_SETTINGS[plugin].format(strategy)}{others}"
