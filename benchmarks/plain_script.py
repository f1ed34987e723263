"""Runs plain_script.sh on the embedded node, with the same programs and cores as a run has."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.device_turn import (
    DURATION_S,
    LEVELS,
    TOKENS_IN,
    TOKENS_OUT,
    Request,
    Turn,
    turn_of,
)
from cotenant.stack.cache import conda_environment
from tests.support.real_stack import RealStack

_CONTEXT_TOKENS = 160


def script_turn(stack: RealStack) -> Turn:
    kubectl = conda_environment("kubectl", ["kubernetes-client"]) / "bin"
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | _settings(stack.site) | {"OUT": folder, "LC_ALL": "C"}
        env |= {
            "KUBECONFIG": str(stack.admin_kubeconfig),
            "KUBECACHEDIR": str(stack.home / "kubectl"),
            "PATH": f"{kubectl}:{env['PATH']}",
        }
        script = ["bash", Path(__file__).with_suffix(".sh")]
        done = subprocess.run(script, env=env, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"The script failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        start_s, end_s = map(float, Path(folder, "held").read_text().split())
        return turn_of(end_s - start_s, _succeeded(Path(folder)))


def _settings(site: dict) -> dict[str, str]:
    [device], [model] = site["devices"], site["models"].values()
    cores, half = device["cores"], len(device["cores"]) // 2
    settings = {
        "IMAGE": site["runtimes"]["llamacpp"]["image"],
        "SERVER": site["runtimes"]["llamacpp"]["program"],
        "AIPERF": Path(site["runtimes"]["aiperf"]["program"]).with_name("aiperf"),
        "MODEL": model["model"],
        "TOKENIZER": model["tokenizer"],
        "HOST_PATHS": "\n".join(site["host_paths"]),
        "CORES_A": ",".join(map(str, cores[:half])),
        "CORES_B": ",".join(map(str, cores[half:])),
        "LOAD_CORES": ",".join(map(str, site["load_cores"] or cores)),
        "LEVELS": " ".join(map(str, LEVELS)),
        "DURATION": DURATION_S,
        "TOKENS_IN": TOKENS_IN,
        "TOKENS_OUT": TOKENS_OUT,
        "CONTEXT": _CONTEXT_TOKENS,
    }
    return {name: str(value) for name, value in settings.items()}


def _succeeded(folder: Path) -> Iterator[Request]:
    for path in folder.glob("*/*/profile_export.jsonl"):
        for record in map(json.loads, path.read_text().splitlines()):
            about = record["metadata"]
            if about["benchmark_phase"] == "profiling" and not record.get("error"):
                times = about["request_start_ns"], about["request_end_ns"]
                yield Request(int(path.parts[-3]), path.parts[-2], *times)
