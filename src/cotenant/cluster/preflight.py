"""Checks, without changing anything, that a site is what its file says."""

from kubernetes.utils import parse_quantity

from cotenant.cluster.api import Cluster
from cotenant.cluster.lease import LEASE_NAMESPACE
from cotenant.spec.site import Site


def site_problems(cluster: Cluster, site: Site) -> list[str]:
    problems = [
        f"the namespace {name} is missing; create it with: kubectl create namespace {name}"
        for name in (site.namespace, LEASE_NAMESPACE)
        if not cluster.has_namespace(name)
    ]
    node = cluster.node(site.node)
    if node is None:
        return [*problems, f"the cluster has no node {site.node}"]
    ready = [each["status"] for each in node["status"]["conditions"] if each["type"] == "Ready"]
    if ready != ["True"]:
        problems.append(f"the node {site.node} is not Ready")
    if node.get("spec", {}).get("unschedulable"):
        problems.append(f"the node {site.node} is cordoned")
    cores = int(parse_quantity(node["status"]["capacity"]["cpu"]))
    if (wanted := len({*site.device.cores, *site.load_cores})) > cores:
        problems.append(f"the site names {wanted} cores, but the node {site.node} has {cores}")
    return problems


def node_versions(cluster: Cluster, site: Site) -> dict[str, str]:
    info = (cluster.node(site.node) or {}).get("status", {}).get("nodeInfo", {})
    return cluster.versions() | {
        "kubelet": info.get("kubeletVersion"),
        "container_runtime": info.get("containerRuntimeVersion"),
        "kernel": info.get("kernelVersion"),
    }
