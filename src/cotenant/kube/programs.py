"""Our programs that run inside pods. They arrive by ConfigMap, in place of an image."""

from collections.abc import Mapping
from importlib.metadata import distribution

from cotenant.benchmark.plan.run_plan import RunPlan
from cotenant.common.paths import bundled_dir
from cotenant.config.job_plans import PodPlan
from cotenant.kube.naming import AttemptId
from cotenant.kube.pods import Manifest, metadata, with_volume

PROGRAMS_DIR = "/opt/cotenant"
WORK_DIR = "/var/cotenant"
PROBE = f"{PROGRAMS_DIR}/gpu_probe.py"
PROBE_REPORT = f"{WORK_DIR}/start.json"
# How their files' names start.
_OF_POWER_RUNS = ("power_", "clock_keeper", "cpu_activity", "gpu_activity", "gpu_stress", "stress")
_OF_PROBES = "probe_"


def pod_programs(with_nvml: bool = False) -> dict[str, str]:
    """The source of everything that runs inside pods, by file name."""
    folder = bundled_dir() / "include" / "collectors"
    programs = {path.name: path.read_text() for path in sorted(folder.iterdir()) if path.is_file()}
    if with_nvml:
        programs["pynvml.py"] = distribution("nvidia-ml-py").locate_file("pynvml.py").read_text()
    return programs


def programs_of_run(plan: RunPlan, programs: Mapping[str, str] | None = None) -> dict[str, str]:
    """Only those that it may run, since their hashes say whether two runs were set up alike."""
    unused = _OF_POWER_RUNS if plan.watchers else (*_OF_POWER_RUNS, _OF_PROBES)
    programs = programs or pod_programs(with_nvml=plan.on_gpu)
    return {name: text for name, text in programs.items() if not name.startswith(unused)}


def programs_config_map(plan: PodPlan, attempt: AttemptId, programs: Mapping[str, str]) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata(plan, attempt, "programs", "programs"),
        "immutable": True,
        "data": dict(programs),
    }


def with_programs(pod: Manifest, attempt: AttemptId) -> Manifest:
    source = {"configMap": {"name": attempt.name("programs")}}
    pod = with_volume(pod, "programs", PROGRAMS_DIR, source)
    return with_volume(pod, "work", WORK_DIR, {"emptyDir": {}})
