"""Measures the collector's CPU use while it samples GPUs at 10 Hz, on the stand-in NVML library.

Run it with: ./run bench collector-cost
It needs gcc, and user namespaces to give each tenant its marker mount.
The ratio is of 8 GPUs to the CPU's readings alone.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.comparison import alternate, print_figures, print_machine, print_ratio
from cotenant.common.retry import with_retry
from tests.gpu.nvml_stub import Gpu, NvmlStub, Process
from tests.support.pod_programs import PROGRAMS

TENANTS = ("a", "b")
GPU_COUNTS = (2, 8)
GPU_PERIOD_S = 0.1
SEAL_PERIOD_S = 10
START_LIMIT_S = 60
# This is long enough for the collector to stop checking the node's other processes for a tenant.
SETTLE_S = 7


@contextmanager
def running(command: Sequence[str | Path], env: dict[str, str]) -> Iterator[int]:
    with subprocess.Popen(command, env=os.environ | env) as process:
        try:
            yield process.pid
        finally:
            process.kill()


def tenant_command(marker: Path) -> list[str | Path]:
    marker.mkdir()
    script = 'mount -t tmpfs none "$0" && exec sleep infinity'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, marker]


def store_new_samples(client: httpx.Client, stored: dict[str, bytes]) -> None:
    for file in client.post("seal", json={}).raise_for_status().json()["files"]:
        while len(content := stored.get(file["name"], b"")) < file["size"]:
            chunk = client.post("read", json={"name": file["name"], "offset": len(content)})
            stored[file["name"]] = content + chunk.raise_for_status().content


def measure(
    settings: dict[str, Any], env: dict[str, str], seals: int
) -> tuple[float, list[dict[str, Any]]]:
    """Run the collector, and return its CPU use in percent of a core, with its samples."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = PROGRAMS / "collector.py"
    stored: dict[str, bytes] = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        running(
            [sys.executable, program, json.dumps(settings | {"port": port, "folder": folder})], env
        ) as pid,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        with_retry(client.post, httpx.ConnectError, START_LIMIT_S)("describe", json={})
        time.sleep(SETTLE_S)
        store_new_samples(client, stored)
        settled, collector = len(stored), psutil.Process(pid)
        started_s, before = time.monotonic(), collector.cpu_times()
        for _ in range(seals):
            time.sleep(SEAL_PERIOD_S)
            store_new_samples(client, stored)
        seconds, after = time.monotonic() - started_s, collector.cpu_times()
    cpu_s = after.user + after.system - before.user - before.system
    lines = b"".join(list(stored.values())[settled:]).splitlines()
    return 100 * cpu_s / seconds, [json.loads(line) for line in lines]


def collector_settings(gpus: Sequence[Gpu], markers: dict[str, str]) -> dict[str, Any]:
    sources: dict[str, Any] = {"cpu": {"device": "host", "cores": [], "markers": markers}}
    if not gpus:
        return {"period_s": 1.0, "sources": sources}
    devices = {gpu.uuid: f"gpu{index}" for index, gpu in enumerate(gpus)}
    sources["nvml"] = {"devices": devices, "markers": markers, "period_s": GPU_PERIOD_S}
    return {"period_s": 1.0, "sources": sources, "gpus": {"markers": markers, "host_pid": True}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seals", type=int, default=3, help=f"each is {SEAL_PERIOD_S} s a case")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stub = NvmlStub(folder / "nvml")
        markers = {tenant: str(folder / f"marker-{tenant}") for tenant in TENANTS}
        processes = [
            Process(stack.enter_context(running(tenant_command(Path(marker)), {})), 8000, 40)
            for marker in markers.values()
        ]

        def cpu_pct(count: int) -> float:
            gpus = [Gpu(f"GPU-{index}", processes=processes) for index in range(count)]
            stub.write(gpus)
            used_pct, samples = measure(collector_settings(gpus, markers), stub.env, options.seals)
            complete = {(each["device"], each["tenant"]) for each in samples if not each["missing"]}
            if len(complete) != (count + 1) * (len(TENANTS) + 1):
                sys.exit("Some device or tenant was not read, so the cost would be understated.")
            if not used_pct:
                sys.exit("The collector used less than one tick of the clock; raise --seals.")
            return used_pct

        cases = {"cpu at 1 Hz": 0} | {f"and {count} GPUs at 10 Hz": count for count in GPU_COUNTS}
        print_machine()
        sides = {name: partial(cpu_pct, count) for name, count in cases.items()}
        costs = alternate(sides, options.rounds)
    print("NVML is a stand-in here: what a real driver's calls cost is not included.")
    print_figures(costs, "% of a core")
    baseline, *_, most = costs.values()
    print_ratio(most, baseline)


if __name__ == "__main__":
    main()
