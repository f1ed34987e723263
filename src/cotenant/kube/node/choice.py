"""Chooses the node of a site that selects it by labels, and reads the UUIDs of its GPUs."""

import math
from collections.abc import Mapping

from cotenant.common.errors import CotenantError
from cotenant.common.retry import wait_until
from cotenant.config.devices import Gpu, card_of
from cotenant.config.site import Site
from cotenant.kube.client import Cluster
from cotenant.kube.node.facts import NodeFacts, existing_node, foreign_gpu_pods, is_ready, pinned_to
from cotenant.kube.pods import Manifest
from cotenant.kube.trial_pods import read_gpus

# One card's memory differs a little between drivers.
_MEMORY_TOLERANCE = 0.02


def locate_site(cluster: Cluster, site: Site) -> Site:
    """Choose a node for a site that gives only a node selector, and fill in its GPUs' UUIDs.

    A short-lived pod reads the GPUs. A site that names its node is returned as it is.
    """
    if not site.awaits_node:
        return site
    site = with_chosen_node(cluster, site)
    if site.device.kind == "cpu":
        return site
    _await_end_of_switch(cluster, site)
    gpus = read_gpus(cluster, site).gpus
    _require_as_described(site, gpus)
    return site.with_uuids([gpu.uuid for gpu in gpus])


def require_chosen_node(cluster: Cluster, name: str, labels: Mapping[str, str]) -> None:
    """Refuse a study's run if the node that the study chose by these labels no longer has them."""
    node = cluster.node(name)
    if node is None or not _matches(labels, node):
        raise CotenantError(
            f"This study began on the node {name}, which has gone or no longer has "
            f"the labels {_selector(labels)}. Trigger a new study, which chooses a node anew."
        )


def with_chosen_node(cluster: Cluster, site: Site) -> Site:
    """Return the site pinned to the first Ready, uncordoned node, by name, that its labels select.

    A node on which others use the GPUs comes last. The site's GPU UUIDs are still placeholders.
    """
    if not site.awaits_node:
        return site
    matching = sorted(
        (node for node in cluster.nodes() if _matches(site.node_selector, node)), key=_name
    )
    if not matching:
        raise CotenantError(
            f"No node has the labels {_selector(site.node_selector)}. If its pool has been "
            "scaled to zero, scale it up first."
        )
    usable = [node for node in matching if is_ready(node) and not _is_cordoned_by_others(node)]
    if not usable:
        raise CotenantError(
            f"Every node with the labels {_selector(site.node_selector)} is cordoned or not Ready: "
            f"{', '.join(map(_name, matching[:10]))}"
        )
    free = (node for node in usable if not foreign_gpu_pods(cluster, _name(node)))
    return pinned_to(site, next(free, usable[0]))


def _await_end_of_switch(cluster: Cluster, site: Site) -> None:
    """Wait while another run changes the node, since MIG cannot change while a pod uses NVML."""
    wait_until(lambda: not _is_switching(existing_node(cluster, site.node)), site.switch_limit_s, 1)


def _require_as_described(site: Site, gpus: list[Gpu]) -> None:
    """Raise an error if the node's GPUs differ from the site's file in number, card, SMs or memory.

    Shares and memory are planned from that file.
    """
    device = site.device

    def is_alike(gpu: Gpu) -> bool:
        memory_mib = gpu.memory_mib or device.memory_mib  # Under MIG, it cannot be read.
        return (
            gpu.sms in (None, device.sms)
            and math.isclose(memory_mib, device.memory_mib, rel_tol=_MEMORY_TOLERANCE)
            and (not device.card or card_of(gpu.product) in (None, device.card))
        )

    if len(gpus) != len(site.devices) or not all(map(is_alike, gpus)):
        described = device.card or f"a GPU of {device.memory_mib} MiB and {device.sms} SMs"
        products = " and ".join(dict.fromkeys(gpu.product for gpu in gpus))
        raise CotenantError(
            f"The site {site.name} describes {len(site.devices)} x {described}, but its labels "
            f"chose {site.node}, which has {len(gpus)} x {products}. Narrow its `node_selector` "
            "to one kind of node, or run `discover` again."
        )


def _matches(labels: Mapping[str, str], node: Manifest) -> bool:
    """Tell whether the node has all these labels, ignoring a run's temporary changes to them."""
    return labels.items() <= NodeFacts.of(node).at_rest().labels.items()


def _is_cordoned_by_others(node: Manifest) -> bool:
    is_cordoned = node.get("spec", {}).get("unschedulable")
    return bool(is_cordoned) and not _is_switching(node)


def _is_switching(node: Manifest) -> bool:
    return bool((NodeFacts.of(node).saved or {}).get("cordoned"))


def _name(node: Manifest) -> str:
    return str(node["metadata"]["name"])


def _selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())
