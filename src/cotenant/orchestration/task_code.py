"""The code that tasks run, imported on first use, so that parsing a DAG pays for none of it.

Builders, operators and sensors reach it only as `task_code.steps.preflight(run)`.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "evidence",
    "freezing",
    "node_job",
    "pod_steps",
    "power_preflight",
    "power_stages",
    "power_steps",
    "probe_job",
    "resuming",
    "run",
    "samples",
    "services",
    "steps",
    "stopping",
    "sweep_tasks",
    "tasks",
    "teardown",
]

ELSEWHERE = {
    "run": "benchmark.run",
    "pod_steps": "benchmark.steps.deploy",
    "evidence": "benchmark.steps.evidence",
    "samples": "benchmark.steps.samples",
    "teardown": "benchmark.steps.teardown",
    "steps": "benchmark.steps.prepare",
    "node_job": "jobs.job",
    "power_preflight": "power.record.preflight",
    "power_steps": "power.record.steps",
    "probe_job": "probes.steps",
}

if TYPE_CHECKING:
    from cotenant.benchmark import run
    from cotenant.benchmark.steps import deploy as pod_steps
    from cotenant.benchmark.steps import evidence, samples, teardown
    from cotenant.benchmark.steps import prepare as steps
    from cotenant.jobs import job as node_job
    from cotenant.orchestration import (
        freezing,
        power_stages,
        resuming,
        services,
        stopping,
        sweep_tasks,
        tasks,
    )
    from cotenant.power.record import preflight as power_preflight
    from cotenant.power.record import steps as power_steps
    from cotenant.probes import steps as probe_job
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"cotenant.{ELSEWHERE.get(name, f'orchestration.{name}')}")
