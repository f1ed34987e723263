"""Describe a GPU node as a site, by trying how a pod gets a GPU there and reading what it sees."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from cotenant.benchmark.deploy.preflight import (
    ADMIN_ACCESS_LABEL,
    has_admin_claim_template,
    planned_switch,
)
from cotenant.benchmark.plan.build import plan_run
from cotenant.common.errors import CotenantError, InputError
from cotenant.common.validation import match_keys
from cotenant.config.catalogue import Catalogue
from cotenant.config.devices import Inventory, device_entry
from cotenant.config.new_files import new_template_file
from cotenant.config.site import (
    EMBEDDED_GPU_SITE,
    EMBEDDED_SITE,
    EXAMPLE_SITES,
    UNCHOSEN_NODE,
    GpuAccess,
    Site,
)
from cotenant.kube.client import Cluster
from cotenant.kube.lease import NodeLease
from cotenant.kube.node.choice import with_chosen_node
from cotenant.kube.node.facts import NodeFacts, existing_node, site_problems
from cotenant.kube.node.plugins import NodePlatform, recognise
from cotenant.kube.pods import DRA_CLASS, HOSTNAME_LABEL, Manifest, admin_claim_template
from cotenant.kube.trial_pods import (
    TrialTimeoutError,
    read_gpus,
    require_gpu_by_uuid,
    require_plain_pod,
)

_NAMESPACE = "cotenant"
_PROVISIONAL = "being_discovered"
_RUNTIME_CLASS = "nvidia"
# Where Google's driver installer leaves the driver, and where Google's plugin would mount it.
_GKE_DRIVER = {"host_path": "/home/kubernetes/bin/nvidia", "path": "/usr/local/nvidia"}
_GPU_TAINT = re.compile("gpu|nvidia", re.IGNORECASE)
# A run that can be planned on any card, for asking what its mode needs of the node.
_SMALLEST_RUN = {"model": "smollm2-135m", "engine": "vllm", "suite": "quick"}
_PRIVILEGES: dict[GpuAccess, str] = {
    "nri": "can reach every GPU of the node",
    "dra": "has admin access to every GPU of the node",
    "variable_sys_admin": "has the capability SYS_ADMIN",
    "cdi_sys_admin": "has the capability SYS_ADMIN",
    "privileged": "runs in a privileged container",
}

Keys = dict[str, Any]


def discover_site(
    node: str,
    given: Mapping[str, Any],
    connect: Callable[[Site], Cluster],
    say: Callable[[str], None] = lambda _: None,
) -> Keys:
    """Return the content of a node's site file, and `say` what is tried meanwhile.

    `given` are the keys that the user knows already. They are kept, and no alternative to them is
    tried. Consent, such as `may_change`, is in the result only if it was given.
    """
    user_keys = _given_keys(given)
    cluster = connect(_site_for_connecting(node, user_keys))
    found = existing_node(cluster, node)
    recognised = recognise(found, cluster.pods_on(node))
    say(f"{node} is a node of {recognised}.")
    keys: Keys = {
        "description": f"The GPUs of {node}, on {recognised}.",
        "namespace": _NAMESPACE,
        "node": node,
        "platform": recognised.platform,
    }
    keys |= _placement(found) | (
        {"driver_folder": _GKE_DRIVER} if recognised.platform == "gke" else {}
    )
    keys |= user_keys
    _require_usable(cluster, _provisional(keys), found)

    candidate, inventory = _find_gpu_access(cluster, keys, recognised, say)
    keys |= candidate
    if keys["gpu_access"] != "privileged" and "driver_folder" not in user_keys:
        keys.pop("driver_folder", None)
    keys["devices"] = _devices(cluster, _provisional(keys), inventory)
    options = _mode_options(cluster, keys, NodeFacts.of(found))
    for mode, chosen in _provisional(keys).mode_options.items():
        options[mode] = options.get(mode, {}) | chosen
    return keys | ({"mode_options": options} if options else {})


def discover_by_labels(
    selector: str,
    given: Mapping[str, Any],
    connect: Callable[[Site], Cluster],
    say: Callable[[str], None] = lambda _: None,
) -> Keys:
    """Describe one node that matches `selector`, and return a site file for any such node.

    `selector` is KEY=VALUE,... The file holds those labels in place of a node name and GPU UUIDs.
    """
    pairs = [each.partition("=") for each in selector.split(",")]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise InputError(f"labels are written KEY=VALUE,KEY=VALUE; got {selector!r}")
    user_keys = _given_keys(given)
    labels = {key.strip(): value.strip() for key, _, value in pairs}
    labels |= _site_for_connecting(UNCHOSEN_NODE, user_keys).node_selector
    user_keys.pop("node_selector", None)
    unplaced = _site_for_connecting(UNCHOSEN_NODE, user_keys | {"node_selector": labels})
    node = with_chosen_node(connect(unplaced), unplaced).node
    keys = discover_site(node, user_keys, connect, say)
    del keys["node"]
    return keys | {
        "description": user_keys.get(
            "description", f"The GPUs of a node with the labels {selector}."
        ),
        "node_selector": labels,
        "devices": [{k: v for k, v in each.items() if k != "uuid"} for each in keys["devices"]],
    }


def new_site_file(name: str) -> Path:
    """Return the file in which to save a new site. It refuses a name that is taken or invalid."""
    taken = {EMBEDDED_SITE, EMBEDDED_GPU_SITE, *Catalogue().names(Site)}
    return new_template_file(Site, name, taken)


def _given_keys(given: Mapping[str, Any]) -> Keys:
    """Return the site keys that the user gave, refusing those that only discovery may set."""
    return match_keys("key", given, set(Site.model_fields) - {"name", "node", "devices"})


def _site_for_connecting(node: str, given: Keys) -> Site:
    """Return a provisional site that is complete enough to reach the cluster.

    The user's `gpu_access` is set aside, since it may need keys that depend on the platform.
    """
    return _provisional({"namespace": _NAMESPACE, "node": node, **given, "gpu_access": "variable"})


def _provisional(keys: Keys) -> Site:
    """Return a site with these keys, and with made-up GPUs until the real ones have been read."""
    placeholder = Catalogue().get(Site, EXAMPLE_SITES["gpu"]).device.model_dump()
    return Site.parse({"devices": [placeholder], **keys, "name": _PROVISIONAL}, "the site")


def _placement(node: Manifest) -> Keys:
    """Return the site's `tolerations` and `node_selector` that let a pod onto this node.

    They tolerate its GPU taints, and give its hostname label if that differs from its name.
    """
    keys: Keys = {}
    tolerations = [
        {"key": taint["key"], "effect": taint["effect"]}
        | ({"value": taint["value"]} if taint.get("value") else {"operator": "Exists"})
        for taint in _blocking_taints(node)
        if _GPU_TAINT.search(f"{taint['key']}={taint.get('value', '')}")
    ]
    if tolerations:
        keys["tolerations"] = tolerations
    hostname = node["metadata"].get("labels", {}).get(HOSTNAME_LABEL)
    if hostname not in (None, node["metadata"]["name"]):
        keys["node_selector"] = {HOSTNAME_LABEL: hostname}
    return keys


def _blocking_taints(node: Manifest) -> list[Manifest]:
    """Return the node's taints that keep pods off it, other than ours and Kubernetes' own."""
    return [
        taint
        for taint in node.get("spec", {}).get("taints", [])
        if taint["effect"] != "PreferNoSchedule"
        and not taint["key"].startswith(("cotenant/", "node.kubernetes.io/"))
    ]


def _require_usable(cluster: Cluster, site: Site, node: Manifest) -> None:
    """Raise an error if the node is not ready, has a taint not tolerated, or is held by a run."""
    if problems := site_problems(cluster, site):
        raise CotenantError("; ".join(problems))
    # Another taint may keep the node for someone else, so it is for the user to tolerate it.
    taints = _blocking_taints(node)
    for taint in taints:
        if not any(each.tolerates(taint) for each in site.tolerations):
            listing = ", ".join(f"{{key: {each['key']}, operator: Exists}}" for each in taints)
            raise CotenantError(
                f"{site.node} has the taint {taint['key']}. If you may use the node, add: "
                f"--set 'tolerations=[{listing}]'"
            )
    if owner := NodeLease(cluster, site.node, "", "").owner():
        raise CotenantError(f"{owner} has {site.node}, and may have changed it. Try again later.")


def _find_gpu_access(
    cluster: Cluster, keys: Keys, recognised: NodePlatform, say: Callable[[str], None]
) -> tuple[Keys, Inventory]:
    """Try each way of giving a pod GPUs, and return the least privileged one that works.

    A way works if a trial pod gets all GPUs, and another gets one GPU by its UUID. The result is
    the site's `gpu_access` and `runtime_class`, and the GPUs that the pod saw.
    """
    failures: list[str] = []
    say("Trying each way in which a pod can get a GPU. The first pod's image may take minutes.")
    # This pulls the image, so that a later failure can only be due to the GPU settings.
    require_plain_pod(cluster, _provisional(keys | {"gpu_access": "variable"}))
    for candidate in _access_candidates(cluster, keys, recognised):
        site = _provisional(keys | candidate)
        words = f"gpu_access: {site.gpu_access}, runtime_class: {site.runtime_class or 'null'}"
        try:
            with _claim_template(cluster, site):
                inventory = read_gpus(cluster, site)
                require_gpu_by_uuid(cluster, site, inventory)
        except TrialTimeoutError as error:
            # Going on could choose a method with more privilege than the node needs.
            raise CotenantError(
                f"It is not known whether a pod gets its GPUs with {words}, since {error}. Try "
                "again, or choose the way yourself: --set gpu_access=NAME"
            ) from None
        except CotenantError as error:
            failures.append(f"{words}: {error}")
            say(f"Ruled out {failures[-1]}")
        else:
            say(f"A pod gets its GPUs with {words}.")
            if privilege := _PRIVILEGES.get(site.gpu_access):
                say(f"In modes that name a GPU by UUID, such as mps, the engine {privilege}.")
            return candidate, inventory
    raise CotenantError(
        f"No pod on {keys['node']} got its GPUs. The last try was with {failures[-1]}. "
        f"{_remedy(recognised, keys['namespace'])}"
    )


def _access_candidates(cluster: Cluster, keys: Keys, recognised: NodePlatform) -> Iterator[Keys]:
    """Yield each `gpu_access` and `runtime_class` worth trying, the least privileged first."""
    is_possible = {
        "nri": recognised.stack.startswith("operator"),
        "dra": cluster.exists(f"resource.k8s.io/v1/deviceclasses/{DRA_CLASS}")
        and DRA_CLASS in cluster.dra_drivers(keys["node"]),
        "privileged": bool(keys.get("driver_folder")),
    }
    accesses = [each for each in get_args(GpuAccess) if is_possible.get(each, True)]
    has_class = cluster.exists(f"node.k8s.io/v1/runtimeclasses/{_RUNTIME_CLASS}")
    classes = [_RUNTIME_CLASS, None] if has_class else [None]
    for access in [keys["gpu_access"]] if "gpu_access" in keys else accesses:
        for name in [keys["runtime_class"]] if "runtime_class" in keys else classes:
            yield {"gpu_access": access, "runtime_class": name}


@contextmanager
def _claim_template(cluster: Cluster, site: Site) -> Iterator[None]:
    """Create the ResourceClaimTemplate that pods need under `gpu_access: dra`, if it is missing.

    It is deleted again if the block fails.
    """
    if site.gpu_access != "dra" or has_admin_claim_template(cluster, site):
        yield
        return
    template = admin_claim_template(site.namespace)
    cluster.create(template)
    try:
        yield
    except BaseException:
        address = template["apiVersion"], template["kind"], site.namespace
        cluster.delete_object(*address, template["metadata"]["name"])
        raise


def _remedy(recognised: NodePlatform, namespace: str) -> str:
    """Return advice for a node on which no pod got a GPU."""
    if recognised.stack == "operator_dra":
        return (
            "A claim with admin access needs a label on its namespace: "
            f"kubectl label namespace {namespace} {ADMIN_ACCESS_LABEL}=true"
        )
    if recognised.stack == "operator_nri":
        return (
            f"The NRI plugin serves only the namespaces on its list: add {namespace} to "
            "NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES in the GPU Operator's toolkit.env."
        )
    return (
        "Check that the node has NVIDIA's driver and container toolkit, and that the namespace's "
        "pod security admits these pods. Give a RuntimeClass of another name as `runtime_class`. "
        "Without a toolkit, give the folder with the driver's lib64 and bin: "
        "--set 'driver_folder={host_path: FOLDER, path: /usr/local/nvidia}'"
    )


def _devices(cluster: Cluster, site: Site, inventory: Inventory) -> list[Keys]:
    """Return the site's entry for each GPU. GPUs in MIG mode may need a second, privileged read."""
    try:
        return [device_entry(gpu) for gpu in inventory.gpus]
    except CotenantError:
        if not any(gpu.mig_mode == "enabled" for gpu in inventory.gpus):
            raise
    return [device_entry(gpu) for gpu in read_gpus(cluster, site, monitors_mig=True).gpus]


def _mode_options(cluster: Cluster, keys: Keys, node: NodeFacts) -> dict[str, Keys]:
    """Return the site's `mode_options` that fit the node's present device plugin and MIG strategy.

    With them, `exclusive` names its GPU by UUID if the plugin offers no whole GPUs, and `mig` keeps
    the node's strategy.
    """
    options: dict[str, Keys] = {}
    catalogue = Catalogue(site_elsewhere=lambda _: keys)
    given = {"site": _PROVISIONAL, "attach": "plugin", **_SMALLEST_RUN}
    if any(planned_switch(cluster, plan_run(catalogue, "exclusive", given))):
        # NVIDIA's plugin does not offer whole GPUs here now, and a UUID needs no plugin.
        options["exclusive"] = {"attach": "uuid"}
    if (strategy := node.labels.get("nvidia.com/mig.strategy")) in ("single", "mixed"):
        options["mig"] = {"strategy": strategy}
    return options
