"""Reads the programs in `include/collectors/`, and delivers them to pods.

They travel in a ConfigMap, so a cluster needs no image of ours. A ConfigMap has no folders: in a
pod, all programs lie side by side and import each other by bare name.
"""

from collections.abc import Mapping
from importlib.metadata import distribution
from pathlib import Path

from cotenant.common.paths import bundled_dir
from cotenant.config.job_plans import PodPlan
from cotenant.kube.naming import AttemptId
from cotenant.kube.pods import Manifest, metadata, with_volume

PROGRAMS_DIR = "/opt/cotenant"
WORK_DIR = "/var/cotenant"
PROBE = f"{PROGRAMS_DIR}/gpu_probe.py"
PROBE_REPORT = f"{WORK_DIR}/start.json"


def program_files(folder: str = "") -> list[Path]:
    """Return the files in one job's folder, or by default in all of them, sorted by name."""
    paths = (bundled_dir() / "include" / "collectors" / folder).rglob("*")
    files = [path for path in paths if path.is_file() and path.parent.name != "__pycache__"]
    return sorted(files, key=lambda path: path.name)


def pod_programs(with_nvml: bool = False) -> dict[str, str]:
    """Return the source of every pod program by file name, with NVML's binding if asked for."""
    programs = {path.name: path.read_text() for path in program_files()}
    if with_nvml:
        programs["pynvml.py"] = distribution("nvidia-ml-py").locate_file("pynvml.py").read_text()
    return programs


def write_programs(folder: Path) -> Path:
    """Write all programs into `folder`, side by side as in a pod, and return the folder."""
    folder.mkdir(exist_ok=True)
    for name, source in pod_programs().items():
        (folder / name).write_text(source)
    return folder


def programs_config_map(plan: PodPlan, attempt: AttemptId, programs: Mapping[str, str]) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata(plan, attempt, "programs", "programs"),
        "immutable": True,
        "data": dict(programs),
    }


def with_programs(pod: Manifest, attempt: AttemptId) -> Manifest:
    """Return the pod with the programs and an empty work folder mounted."""
    source = {"configMap": {"name": attempt.name("programs")}}
    pod = with_volume(pod, "programs", PROGRAMS_DIR, source)
    return with_volume(pod, "work", WORK_DIR, {"emptyDir": {}})
