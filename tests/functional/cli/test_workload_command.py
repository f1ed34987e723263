"""The command `workload`, as a user runs it."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import yaml

CHART = Path(__file__).parents[2] / "unit" / "exchange" / "deployments" / "chart.yaml"
SIZES = ["kind=chat", "weights_mib=2000", "kv_bytes_per_token=10000"]


def test_a_piped_chart_is_saved_privately_and_renders(tmp_path):
    def cotenant(*words, text=None):
        command = [Path(sys.executable).with_name("cotenant"), *words]
        env = os.environ | {"COTENANT_HOME": str(tmp_path)}
        return subprocess.run(command, input=text, capture_output=True, text=True, env=env)

    save = ["workload", "-", "--save", "mine", *(f"--set={each}" for each in SIZES)]
    saved = cotenant(*save, text=CHART.read_text())
    assert saved.returncode == 0, saved.stderr
    path = tmp_path / "templates" / "workloads" / "mine.yaml"
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == (saved.stdout, 0o600)
    assert "--gpu_memory_utilization" in saved.stderr
    assert cotenant(*save, text=CHART.read_text()).returncode == 2
    pods = list(yaml.safe_load_all(cotenant("render", "hami", "--set", "model=mine").stdout))
    assert [pod["spec"]["containers"][0]["image"] for pod in pods] == [
        "example.com/shop/vllm:2026.4"
    ] * 2
