"""Turns the power collector's samples into meters (NVML and RAPL) and utilization features."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cotenant.benchmark.metrics.pod_output import Sample
from cotenant.config.devices import HOST_DEVICE
from cotenant.config.expressions import merge
from cotenant.config.site import SiteMeters
from cotenant.kube.pods import Manifest, with_container
from cotenant.power.train.recording import Feature, Meter, Scope

# Container runtimes mask powercap in a pod's own /sys.
_MOUNT = "/host/virtual-devices"
RAPL_SOURCE: Manifest = {"rapl": {"device": HOST_DEVICE, "powercap": f"{_MOUNT}/powercap"}}
# The key in a machine's details that says which NVML reading is the meter: energy or power.
NVML_READING = "nvml_reading"
_GPU_GAUGES = (
    "utilization_pct",
    "memory_utilization_pct",
    "sm_clock_mhz",
    "memory_clock_mhz",
    "temperature_c",
    *(f"{unit}_active_pct" for unit in ("sm", "tensor", "fp32", "dram")),
)
_CPU_COUNTERS = ("cpu_cycles", "cpu_instructions", "cache_misses")


def series_in(samples: Sequence[Sample], details: Mapping[str, Any]) -> list[Meter | Feature]:
    """Convert the collector's samples into time series of power meters and of model features.

    `details` describe the machine: its CPU count, and which NVML reading is its meter.
    """
    readings: dict[tuple[bool, str], list[tuple[float, float]]] = defaultdict(list)
    for sample in (each for each in samples if each.tenant is None):
        for name, value in sample.values.items():
            readings[sample.device == HOST_DEVICE, name].append((sample.time_ns / 1e9, value))
    series: list[Meter | Feature] = [*rapl_meters(samples)]
    for (of_host, name), pairs in readings.items():
        times_s, values = np.array(sorted(pairs)).T
        scope: Scope = "background" if name == "other_cpu_cores" else "all"
        if not of_host and name == details.get(NVML_READING):
            series.append(Meter("gpu", name == "energy_j", times_s, values, "nvml"))
        elif name == "cpu_clock_mhz" or (not of_host and name in _GPU_GAUGES):
            series.append(Feature(name, False, times_s, values))
        elif name in _CPU_COUNTERS:
            series.append(Feature(f"{name}_per_s", True, times_s, values))
        elif name in ("utilization_pct", "other_cpu_cores"):
            cores = values if scope == "background" else values / 100 * int(details["cpu_count"])
            series.append(Feature("cpu_used_cores", False, times_s, cores, scope))
    return series


def choose_nvml_reading(samples: Sequence[Sample]) -> str | None:
    """Return the NVML reading to use as the GPU's meter, or None if neither works.

    The energy counter is preferred. One that stands still is broken, since an idle GPU draws power.
    """
    if len({each.values["energy_j"] for each in samples if "energy_j" in each.values}) > 1:
        return "energy_j"
    return "power_w" if any(each.values.get("power_w") for each in samples) else None


def rapl_meters(samples: Iterable[Sample]) -> list[Meter]:
    """Return a meter for each RAPL component in the samples, as a counter of joules."""
    readings = defaultdict(list)
    for sample in samples:
        for name, joules in sample.values.items():
            if name.startswith("rapl_"):
                component = name.removeprefix("rapl_").removesuffix("_j")
                readings[component].append((sample.time_ns / 1e9, joules))
    ordered = {name: np.array(sorted(pairs)) for name, pairs in readings.items()}
    return [Meter(name, True, each[:, 0], each[:, 1], "rapl") for name, each in ordered.items()]


def with_rapl(pod: Manifest, meters: SiteMeters) -> Manifest:
    """Return the pod with a read-only mount of the node's RAPL counters."""
    mount = {"name": "rapl", "mountPath": _MOUNT, "readOnly": True}
    volume = {"name": "rapl", "hostPath": {"path": meters.rapl_path, "type": "Directory"}}
    return merge(with_container(pod, {"volumeMounts": [mount]}), {"spec": {"volumes": [volume]}})
