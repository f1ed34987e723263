"""Settings of the DRA driver and of Volcano's plugin that would spoil a run, or the node."""

import math
import re
from collections.abc import Iterator

import yaml

from cotenant.cluster.api import Cluster, RefusedError
from cotenant.cluster.node_facts import NodeFacts
from cotenant.cluster.node_plugins import DRA, VOLCANO, Daemon, of_plugin
from cotenant.spec.plan import RunPlan

# The plugin lists each unit of memory as a device, and the kubelet drops a longer list.
_VOLCANO_MOST_UNITS = 60_000
_VOLCANO_CONFIG = "volcano-vgpu-device-config"
# The DRA driver's releases were numbered by year, from 25.3, before it went on from 0.4.
_DRA_FIXED, _DRA_BY_YEAR = (0, 5), (25, 0)


def plugin_setting_gaps(cluster: Cluster, plan: RunPlan, node: NodeFacts) -> Iterator[str]:
    """Yield what is wrong with the plan's plugin, whether it runs or has yet to be started."""
    plugin = plan.node.plugin
    daemons = of_plugin(node.daemons, plugin) or of_plugin(node.daemon_sets, plugin)
    if daemons and plugin == DRA and plan.tenants[0].checks("mps_client"):
        yield from _dra_mps_gaps(daemons[0])
    if daemons and plugin == VOLCANO and "volcano.sh/vgpu-memory" not in node.resources:
        total_mib = sum(device.memory_mib for device in plan.site.devices)
        needed = math.ceil(total_mib / _VOLCANO_MOST_UNITS)
        runs_without_memory = "volcano.sh/vgpu-number" in node.resources
        if needed > 1 and (
            runs_without_memory or (_factor(cluster, daemons[0]) or needed) < needed
        ):
            yield (
                f"Volcano's plugin can offer at most {_VOLCANO_MOST_UNITS} units of memory on a "
                f"node, and this one has {total_mib} MiB: set gpuMemoryFactor to {needed} or more "
                f"in the ConfigMap {_VOLCANO_CONFIG}, and restart {daemons[0]}"
            )


def _dra_mps_gaps(driver: Daemon) -> Iterator[str]:
    if (text := driver.env.get("FEATURE_GATES", "")) is None:
        return
    gates = (gate.strip().partition("=") for gate in text.split(","))
    enabled = {name for name, _, value in gates if value.lower() == "true"}
    if "MPSSupport" not in enabled:
        yield (
            f"{driver} does not serve MPS: turn on its feature gates MPSSupport and "
            "TimeSlicingSettings"
        )
    elif "TimeSlicingSettings" not in enabled and not _resets_compute_mode(driver):
        yield (
            f"{driver} would leave the GPU in exclusive-process mode after MPS, unless it is "
            "release 0.5 or later: upgrade it, or also turn on its feature gate TimeSlicingSettings"
        )


def _resets_compute_mode(driver: Daemon) -> bool:
    """Return whether the image's tag shows a release that resets the compute mode by itself."""
    image = next(each["image"] for each in driver.pod_spec["containers"] if each["name"] == "gpus")
    tag = re.search(r":v?(\d+)\.(\d+)\.\d+[^/]*$", image)
    return tag is not None and _DRA_FIXED <= (int(tag[1]), int(tag[2])) < _DRA_BY_YEAR


def _factor(cluster: Cluster, plugin: Daemon) -> int | None:
    """Return the MiB in a unit of Volcano's memory, from where its plugin reads that, or None."""
    flags = re.findall(r"--gpu-memory-factor[= ](\d+)", " ".join(plugin.words))
    if given := next(filter(None, (*flags, plugin.env.get("GPU_MEMORY_FACTOR"))), None):
        return int(given) if given.isdecimal() else None
    try:
        for namespace in ("kube-system", "volcano-system"):
            if found := cluster.config_map(namespace, _VOLCANO_CONFIG):
                config = yaml.safe_load(found["data"]["device-config.yaml"])
                return int(config["nvidia"]["gpuMemoryFactor"])
    except (RefusedError, yaml.YAMLError, KeyError, TypeError, ValueError):
        return None
    return None
