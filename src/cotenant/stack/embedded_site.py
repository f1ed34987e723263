"""The site file that describes the embedded node."""

import os
from collections.abc import Sequence

import psutil
import yaml

from cotenant.paths import cache_dir, home_dir
from cotenant.spec.settings import DEFAULT_MODEL
from cotenant.spec.site import EMBEDDED_SITE, Device, ModelFiles, RuntimeOverride, Site
from cotenant.spec.templates import Capability
from cotenant.stack.node import LocalNode
from cotenant.stack.pod_software import MODEL_FILE, PodSoftware

KUBERNETES_CONN_ID = "cotenant_embedded"
_MAX_DEVICE_CORES = 4
_MAX_DEVICE_MEMORY_MIB = 4096


def divide_cores(cores: Sequence[int]) -> tuple[list[int], list[int]]:
    """The device's cores, and those for the load generator, if any can be spared.

    The device gets an even number, so that two tenants can halve it.
    """
    count = _MAX_DEVICE_CORES if len(cores) > _MAX_DEVICE_CORES else 2
    return list(cores[-count:]), list(cores[:-count])


def embedded_site(node: LocalNode) -> Site:
    """As far as it can be known before anything is downloaded."""
    cores, load_cores = divide_cores(sorted(os.sched_getaffinity(0)))
    memory_mib = min(_MAX_DEVICE_MEMORY_MIB, psutil.virtual_memory().total // 2**21)
    gaps: dict[Capability, str | None] = {
        "limits": node.limits_gap,
        "several_cores": None if len(cores) > 1 else "It has only one core.",
    }
    return Site(
        name=EMBEDDED_SITE,
        description=f"{len(cores)} CPU cores of this machine, on the local Kubernetes node.",
        kubernetes_conn_id=KUBERNETES_CONN_ID,
        namespace="cotenant",
        node=node.name,
        devices=[Device(name="cpu", kind="cpu", cores=cores, memory_mib=memory_mib)],
        load_cores=load_cores,
        host_paths=[*node.host_paths(), str(cache_dir())],
        lacks={need: gap for need, gap in gaps.items() if gap},
    )


def write_embedded_site(node: LocalNode, software: PodSoftware) -> Site:
    python = RuntimeOverride(image=node.image, program=str(software.python))
    server = RuntimeOverride(image=node.image, program=str(software.llama_server))
    files = ModelFiles(
        model=str(software.model_folder / MODEL_FILE), tokenizer=str(software.model_folder)
    )
    site = embedded_site(node).model_copy(
        update={
            "runtimes": {"llamacpp": server, "aiperf": python, "collector": python},
            "models": {DEFAULT_MODEL: files},
        }
    )
    path = home_dir() / "templates" / "sites" / f"{EMBEDDED_SITE}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    header = "# Written anew by each `cotenant up`. To change it, copy it under another name.\n"
    path.write_text(header + yaml.safe_dump(site.model_dump(exclude={"name"}), sort_keys=False))
    return site
