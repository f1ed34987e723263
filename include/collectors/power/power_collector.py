"""Runs the telemetry collector with the CPU and GPU activity sources that a power run adds."""

import json
import sys

import collector
from cpu_activity import CpuActivity
from sources import Source


def _gpu_activity(device: str, uuid: str) -> Source:
    from gpu_activity import GpuActivity  # Only a GPU run's pod has the binding that it imports.

    return GpuActivity(device, uuid)


if __name__ == "__main__":
    collector.SOURCES.update(cpu_activity=CpuActivity, gpu_activity=_gpu_activity)
    collector.main(json.loads(sys.argv[1]))
