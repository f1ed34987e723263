"""The site file that describes the embedded node's CPU cores."""

import os
from collections.abc import Sequence
from pathlib import Path

import psutil
import yaml

from cotenant.benchmark.plan.model_copies import is_llamacpp
from cotenant.common.files import write_whole
from cotenant.common.paths import cache_dir, home_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.devices import Device
from cotenant.config.site import (
    EMBEDDED_CONN_ID,
    EMBEDDED_SITE,
    ModelFiles,
    RuntimeOverride,
    Site,
    SiteProbes,
)
from cotenant.config.templates import Capability, Engine, Volume
from cotenant.stack.node import LocalNode
from cotenant.stack.pod_software import MODEL_FILE, PodSoftware
from cotenant.stack.pytorch import ENGINE_ENVIRONMENTS

KUBERNETES_CONN_ID = EMBEDDED_CONN_ID
_HEADER = "# Written anew by each `cotenant up`. To change it, copy it under another name.\n"
_MAX_DEVICE_CORES = 4
_MAX_DEVICE_MEMORY_MIB = 4096


def physical_cores() -> list[list[int]]:
    """Return the CPUs that this process may use, grouped by their physical core."""
    groups: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        groups.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return list(groups.values())


def divide_cores(cores: Sequence[list[int]]) -> tuple[list[int], list[int]]:
    """Split the CPUs into those that the benchmark measures and those for the load generator.

    `cores` lists the logical CPUs of each physical core. The measured set has an even size, so that
    two tenants can halve it, and takes one hyperthread from each of its cores. On a machine with a
    single core, it takes both of that core's hyperthreads.
    """
    if len(cores) == 1:
        return cores[0][:2], []
    count = _MAX_DEVICE_CORES if len(cores) > _MAX_DEVICE_CORES else 2
    spare = sorted(cpu for core in cores[:-count] for cpu in core)
    return [core[0] for core in cores[-count:]], spare


def embedded_site(node: LocalNode) -> Site:
    """Return the node's site, without the runtimes and models that must first be downloaded."""
    cores, load_cores = divide_cores(physical_cores())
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
        probes=_probes(),
        lacks={need: gap for need, gap in gaps.items() if gap},
    )


def _probes() -> SiteProbes:
    """Return the site's settings for probes.

    Any command is allowed, since the pods reach no network and whoever can log in owns the machine.
    """
    # The scratch folder lies beside the models, whose own folder pods may only read.
    storage = Volume(path="/scratch", host_path=str(probe_scratch_dir()), read_only=False)
    return SiteProbes(commands=True, fetch_tools=True, storage=storage)


def probe_scratch_dir() -> Path:
    return cache_dir() / "probe-scratch"


def llamacpp_engines() -> list[str]:
    """Return the names of the engines that run llama.cpp, a user's own copies included.

    The node pulls no image, but its own build of llama.cpp can stand in for each of them.
    """
    engines = Catalogue().readable(Engine)
    return ["llamacpp", *(each.name for each in engines if is_llamacpp(each))]


def write_embedded_site(node: LocalNode, software: PodSoftware) -> Site:
    """Write and return the node's site, with the programs and the model in `software`."""
    python = RuntimeOverride(image=node.image, program=str(software.python))
    server = RuntimeOverride(image=node.image, program=str(software.llama_server))
    on_first_use = {
        engine: RuntimeOverride(image=node.image, program=str(environment.python))
        for engine, environment in ENGINE_ENVIRONMENTS.items()
    }
    files = ModelFiles(
        revision=software.workload.revision,
        model=str(software.model_folder / MODEL_FILE),
        tokenizer=str(software.model_folder),
    )
    site = embedded_site(node).model_copy(
        update={
            "runtimes": dict.fromkeys(llamacpp_engines(), server)
            | on_first_use
            | {"aiperf": python, "collector": python},
            "models": {software.workload.model: files},
        }
    )
    probe_scratch_dir().mkdir(exist_ok=True)
    write_site(site)
    return site


def write_site(site: Site) -> None:
    """Write a site as YAML into COTENANT_HOME's templates, marked as generated."""
    content = site.model_dump(exclude={"name"}, exclude_unset=True)
    path = _site_file(site.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, _HEADER + yaml.safe_dump(content, sort_keys=False))


def remove_site(name: str) -> None:
    """Delete the site's file, if `write_site` wrote it."""
    path = _site_file(name)
    if path.exists() and path.read_text(errors="replace").startswith(_HEADER):
        path.unlink()


def _site_file(name: str) -> Path:
    return home_dir() / "templates" / "sites" / f"{name}.yaml"


def runs_kubeconfig() -> Path:
    """Return the path of the kubeconfig with which Airflow's tasks reach the embedded node."""
    return home_dir() / "node" / "runs.kubeconfig"
