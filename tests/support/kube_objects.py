"""Builders of Kubernetes objects, as each sharing stack's documentation describes them."""

import json

from cotenant.common.tables.table import InputFile
from cotenant.planning.stranded.analysis import stranded

GPU = "nvidia.com/gpu"
A100, A100_NAME, A100_MIB = "NVIDIA-A100-SXM4-40GB", "NVIDIA A100-SXM4-40GB", 40960
UUIDS = [f"GPU-{'-'.join(str(n) * size for size in (8, 4, 4, 4, 12))}" for n in range(8)]
DRIVER = "gpu.nvidia.com"


def node(name="a", gpus=2, offers=None, product=A100, labels=None, annotations=None, **more):
    """Return a Node. `more` may set cpu, memory, ready, capacity or any key of the spec."""
    offers = {GPU: gpus} if offers is None else offers
    sizes = {"cpu": more.pop("cpu", 64), "memory": more.pop("memory", "256Gi"), "pods": 110}
    allocatable = _texts(sizes | offers)
    known = {f"{GPU}.count": gpus, f"{GPU}.product": product, f"{GPU}.memory": A100_MIB}
    status = {
        "allocatable": allocatable,
        "capacity": allocatable | _texts(more.pop("capacity", {})),
        "conditions": [{"type": "Ready", "status": more.pop("ready", "True")}],
    }
    labels = {"kubernetes.io/hostname": name, **(known if gpus else {}), **(labels or {})}
    metadata = {"name": name, "labels": _texts(labels), "annotations": annotations or {}}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": metadata,
        "spec": more,
        "status": status,
    }


def shared_node(name="a", gpus=2, replicas=4, resource=GPU, strategy="time-slicing", **more):
    labels = {f"{GPU}.replicas": replicas, f"{GPU}.sharing-strategy": strategy}
    product = more.pop("product", A100) + "-SHARED" * (resource == GPU)
    labels |= more.pop("labels", {})
    return node(name, gpus, {resource: gpus * replicas}, product, labels, **more)


def hami_node(name="a", gpus=2, splits=10, unhealthy=(), **more):
    card = {"count": splits, "devmem": A100_MIB, "devcore": 100, "type": A100_NAME}
    cards = [
        {"id": UUIDS[n], **card, **({} if n in unhealthy else {"health": True})}
        for n in range(gpus)
    ]
    annotations = {"hami.io/node-nvidia-register": json.dumps(cards)}
    return node(name, gpus, {GPU: gpus * splits}, annotations=annotations, **more)


def volcano_node(name="a", gpus=2, **more):
    cards = (f"{UUIDS[n]},10,{A100_MIB},NVIDIA-{A100_NAME},true,hami-core:" for n in range(gpus))
    offers = {"volcano.sh/vgpu-number": 10 * gpus, "volcano.sh/vgpu-memory": A100_MIB * gpus}
    annotations = {"volcano.sh/node-vgpu-register": "".join(cards)}
    return node(name, gpus, offers, annotations=annotations, **more)


def gpushare_node(name="a", gpus=2, **more):
    return node(name, gpus, {"aliyun.com/gpu-mem": 39 * gpus, "aliyun.com/gpu-count": gpus}, **more)


def single_mig_node(name="a", gpus=2, profile="3g.20gb", per_gpu=2, **more):
    return node(name, gpus * per_gpu, product=f"{A100}-MIG-{profile}", **more)


def container(limits=None, **more):
    return {"name": "main", "resources": {"limits": _texts(limits or {})}, **more}


def pod(name, on="a", limits=None, cpu=1, memory="1Gi", metadata=None, status=None, **spec):
    main = container({GPU: 1} if limits is None else limits, env=spec.pop("env", []))
    main["resources"]["requests"] = _texts({"cpu": cpu, "memory": memory})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "work", **(metadata or {})},
        "spec": {"containers": [main], **({"nodeName": on} if on else {}), **spec},
        "status": {"phase": "Running" if on else "Pending", **(status or {})},
    }


def daemon(name, on="a", limits=None, **more):
    metadata = {"namespace": "kube-system", "ownerReferences": [{"kind": "DaemonSet"}]}
    return pod(name, on, limits or {}, metadata=metadata, **{"cpu": 0, "memory": 0, **more})


def hami_pod(name, on="a", mib=20480, cores=0, gpu=None, annotations=None, **more):
    record = {"hami.io/vgpu-devices-allocated": f"{UUIDS[gpu or 0]},NVIDIA,{mib},{cores}:;"}
    annotations = ({} if gpu is None else record) | (annotations or {})
    limits = {GPU: 1, f"{GPU}mem": mib, f"{GPU}cores": cores}
    return pod(name, on, limits, metadata={"annotations": annotations}, **more)


def kai_pod(name, on="a", groups=(), annotations=None, **more):
    labels = {"runai-gpu-group" + f"/{each}" * (len(groups) > 1): each for each in groups}
    metadata = {"labels": labels, "annotations": annotations or {"gpu-fraction": "0.5"}}
    return pod(name, on, {}, metadata=metadata, schedulerName="kai-scheduler", **more)


def reservation(group, on="a"):
    """Return the pod with which KAI Scheduler reserves a GPU for a group of sharing pods."""
    metadata = {"namespace": "kai-resource-reservation", "labels": {"runai-gpu-group": group}}
    return pod(f"gpu-reservation-{group}", on, cpu=0, memory=0, metadata=metadata)


def dra_device(name, **attributes):
    attributes = {"type": "gpu", "productName": A100_NAME} | attributes
    return {"name": name, "attributes": {key: {"string": text} for key, text in attributes.items()}}


def dra_slice(on="a", devices=None, generation=1):
    devices = devices or [dra_device(f"gpu-{n}", uuid=UUIDS[n]) for n in range(2)]
    pool = {"name": on, "generation": generation}
    return {
        "kind": "ResourceSlice",
        "metadata": {"name": f"{on}-{generation}"},
        "spec": {"driver": DRIVER, "nodeName": on, "pool": pool, "devices": devices},
    }


def allocation(*devices, on="a", **more):
    results = [{"driver": DRIVER, "pool": on, "device": each, **more} for each in devices]
    return {"allocation": {"devices": {"results": results}}}


def claim(name, status=None, **request):
    requests = [{"name": "gpu", "exactly": {"deviceClassName": DRIVER, **request}}]
    return {
        "kind": "ResourceClaim",
        "metadata": {"name": name, "namespace": "work"},
        "spec": {"devices": {"requests": requests}},
        "status": status or {},
    }


def claiming_pod(name, claim_name, on="a", **more):
    claims = [{"name": "gpu", "resourceClaimName": claim_name}]
    return pod(name, on, more.pop("limits", {}), resourceClaims=claims, **more)


def listing(*objects):
    return json.dumps({"apiVersion": "v1", "items": objects, "kind": "List"}, indent=4)


def saved(*objects, name="cluster.json"):
    """Return an input file that holds these objects, as `kubectl get -o json` prints them."""
    return InputFile(name, listing(*objects).encode())


def answer(*objects):
    """Return the stranded-capacity analysis of a cluster with these objects."""
    return stranded([saved(*objects, daemon("proxy", on="elsewhere"))])


def held(found):
    """Return the numbers of total, allocated, idle and unknown GPUs in an analysis."""
    keys = ("gpus", "allocated_gpus", "idle_gpus", "unknown_gpus")
    return tuple(round(found.summary[key], 3) for key in keys)


def causes(found):
    """Return the number of stranded GPUs for each cause that strands any."""
    return {
        row["cause"]: round(row["stranded_gpus"], 3) for row in found.causes if row["stranded_gpus"]
    }


def noted(found, words, kind="not_understood"):
    """Return the object names listed under the analysis's notes that contain `words`."""
    notes = [row for row in found.notes if row["kind"] == kind and words in row["text"]]
    return [name for row in notes for name in row["names"]]


def _texts(values):
    return {key: str(value) for key, value in values.items() if value is not None}
