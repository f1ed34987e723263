"""Plays KAI's, Volcano's and HAMi's schedulers: binds their pods, or marks them unschedulable."""

from tests.gpu.hardware import RefusedError
from tests.gpu.installed import KAI_QUEUES, VOLCANO_QUEUES
from tests.gpu.stacks import HAMI, KAI, VOLCANO

# HAMi's chart marks these as `ignoredByScheduler`, and its extender counts them.
_LEFT_TO_HAMI = {"nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores"}


def schedule(cluster, placement, node):
    with placement.lock:
        for pod in placement.refresh():
            if pod.scheduler not in (KAI, VOLCANO, HAMI) or "deletionTimestamp" in pod.metadata:
                continue
            name = pod.metadata["name"]
            path = f"/api/v1/namespaces/{pod.metadata['namespace']}/pods/{name}"
            try:
                _check_queue(cluster, pod)
                _check_node(node, pod)
                placement.place(pod)
            except RefusedError as error:
                _mark_unschedulable(cluster, path, pod, str(error))
            else:
                target = {"kind": "Node", "name": cluster.node_name}
                cluster.create(f"{path}/binding", {"metadata": {"name": name}, "target": target})


def _check_queue(cluster, pod):
    if pod.scheduler == KAI:
        queues, queue = KAI_QUEUES, pod.metadata.get("labels", {}).get("kai.scheduler/queue")
    elif pod.scheduler == VOLCANO:
        queues = VOLCANO_QUEUES
        queue = pod.annotations.get("scheduling.volcano.sh/queue-name", "default")
    else:
        return
    if not queue or not cluster.get(f"{queues}/{queue}"):
        raise RefusedError(f"The queue {queue} does not exist")


def _check_node(node, pod):
    if not pod.spec.get("nodeSelector", {}).items() <= node["metadata"]["labels"].items():
        raise RefusedError("The node does not match the pod's node selector")
    for taint in node["spec"].get("taints", []):
        tolerated = any(_tolerates(each, taint) for each in pod.spec.get("tolerations", []))
        if taint["effect"] != "PreferNoSchedule" and not tolerated:
            raise RefusedError(f"The node has the untolerated taint {taint['key']}")
    # Since 1.13, Volcano counts vgpu-memory-percentage too, although no node advertises it.
    for name in pod.limits.keys() - (_LEFT_TO_HAMI if pod.scheduler == HAMI else set()):
        if "/" in name and node["status"]["allocatable"].get(name, "0") == "0":
            raise RefusedError(f"Insufficient {name}")


def _tolerates(toleration, taint):
    return (
        toleration.get("key", taint["key"]) == taint["key"]
        and toleration.get("effect", taint["effect"]) == taint["effect"]
        and (
            toleration.get("operator") == "Exists" or toleration.get("value") == taint.get("value")
        )
    )


def _mark_unschedulable(cluster, path, pod, message):
    if not any(each.get("message") == message for each in pod.conditions):
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        conditions = [condition | {"message": message}]
        cluster.patch(f"{path}/status", {"status": {"conditions": conditions}})
