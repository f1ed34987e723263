"""Keeps Karpenter and the cluster autoscaler from removing a node while it is needed.

A study and its runs each hold the marks, and a study holds no lease. So the annotation
`cotenant/keep` lists the holders, with the marks' earlier values, and the last holder to leave
puts those back.
"""

import json
from collections.abc import Callable
from datetime import UTC, datetime

import tenacity

from cotenant.config.site import Site
from cotenant.kube.client import Cluster, ConflictError

KEEP_ANNOTATION = "cotenant/keep"
MARKS = ("karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/scale-down-disabled")

# By the id of each study, run or job: since when it has held the marks.
Holders = dict[str, datetime]


def may_patch_node(site: Site) -> bool:
    """Return whether the site's rights allow a change to its node. Most CPU sites' do not."""
    return site.device.kind == "gpu" or site.power.may_lock_clocks


def keep_node(cluster: Cluster, node: str, holder: str) -> None:
    _update(cluster, node, lambda holders: holders | {holder: datetime.now(UTC)})


def release_node(cluster: Cluster, node: str, is_done: Callable[[str, datetime], bool]) -> bool:
    """Drop the holders that are done, and with the last one the marks. Return whether any was."""
    return _update(
        cluster,
        node,
        lambda holders: {
            name: since for name, since in holders.items() if not is_done(name, since)
        },
    )


def release_holder(cluster: Cluster, node: str, holder: str) -> None:
    release_node(cluster, node, lambda name, _: name == holder)


def kept_nodes(cluster: Cluster) -> list[str]:
    every = (node["metadata"] for node in cluster.nodes())
    return [each["name"] for each in every if KEEP_ANNOTATION in each.get("annotations", {})]


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(ConflictError),
    stop=tenacity.stop_after_attempt(20),
    reraise=True,
)
def _update(cluster: Cluster, name: str, change: Callable[[Holders], Holders]) -> bool:
    if (node := cluster.node(name)) is None:
        return False
    now = node["metadata"].get("annotations", {})
    note = json.loads(now.get(KEEP_ANNOTATION, '{"holders": {}, "before": {}}'))
    old = {holder: datetime.fromisoformat(since) for holder, since in note["holders"].items()}
    if (holders := change(old)) == old:
        return False
    annotations: dict[str, str | None]
    if holders:
        # A mark that is there already, and is not on our record, is an administrator's.
        before = note["before"] | {key: now.get(key) for key in MARKS if now.get(key) != "true"}
        times = {holder: since.isoformat() for holder, since in holders.items()}
        text = json.dumps({"holders": times, "before": before})
        annotations = {**dict.fromkeys(before, "true"), KEEP_ANNOTATION: text}
    else:
        ours = {key: value for key, value in note["before"].items() if now.get(key) == "true"}
        annotations = ours | {KEEP_ANNOTATION: None}
    version = node["metadata"]["resourceVersion"]
    cluster.patch_node(name, {"metadata": {"resourceVersion": version, "annotations": annotations}})
    return True
