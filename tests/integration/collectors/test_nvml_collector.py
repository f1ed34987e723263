"""The real collector program, as a pod runs it, on the stand-in library."""

import ctypes.util
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from sources import GPU_CEILINGS

from cotenant.common.retry import wait_until
from tests.gpu import nvml_stub
from tests.gpu.nvml_stub import Gpu, MigInstance, NvmlStub, Process
from tests.support.pod_programs import PROGRAMS

# Every process here has this mount, so that any living PID is the tenant's.
MARKERS = {"a": "/proc"}
GPUS = {"markers": MARKERS, "host_pid": True}
NVML = {"devices": {"GPU-0": "gpu0"}, "markers": MARKERS, "period_s": 0.02}
ABSENT_PID = 2**22 + 1


class RunningCollector:
    def __init__(self, client, folder):
        self._client, self._folder = client, folder

    def call(self, action, **request):
        return self._client.post(action, json=request).raise_for_status().json()

    def wait_for_samples(self, enough):
        """Wait until the samples so far satisfy `enough`, and return them."""
        samples = []

        def has_enough():
            with suppress(httpx.ConnectError):
                batches = [self._folder / each["name"] for each in self.call("seal")["files"]]
                lines = [line for batch in batches for line in batch.read_text().splitlines()]
                samples[:] = map(json.loads, lines)
                return enough(samples)

        assert wait_until(has_enough, 60, 0.02), "the collector did not give the samples"
        return samples


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    return NvmlStub(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def start(stub, tmp_path):
    def start(sources, env=stub.env, python_options=(), **settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        settings |= {"port": port, "folder": str(tmp_path), "period_s": 1.0, "sources": sources}
        program = PROGRAMS / "collector.py"
        command = [sys.executable, *python_options, program, json.dumps(settings)]
        stack.callback(stack.enter_context(subprocess.Popen(command, env=os.environ | env)).kill)
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
        collector = RunningCollector(stack.enter_context(client), tmp_path)
        collector.wait_for_samples(lambda _: True)
        return collector

    with ExitStack() as stack:
        yield start


def test_samples_reach_a_batch_with_their_details(stub, start):
    gpu = Gpu("GPU-0", clock_event_mask=4, processes=[Process(os.getpid(), 100, 7)])
    stub.write([gpu])
    collector = start({"nvml": NVML}, gpus=GPUS)
    gpu.xids = [31]
    stub.write([gpu])
    card, tenant, *_ = collector.wait_for_samples(
        lambda samples: (
            any(each.get("details", {}).get("xids") == [31] for each in samples)
            and any(each["tenant"] for each in samples)
        )
    )
    assert (card["values"].keys(), card["missing"]) == (GPU_CEILINGS.keys(), {})
    assert repr(card["values"]["clock_event_mask"]) == "4"
    assert tenant == {
        "time_ns": card["time_ns"],
        "device": "gpu0",
        "tenant": "a",
        "values": {"gpu_memory_used_mib": 100, "sm_utilization_pct": 7},
        "missing": {},
    }
    assert set(collector.call("describe")) == {"gpu_driver", "cuda_driver", "gpu_product", "nvml"}


def test_an_inspection_shows_every_gpu_and_each_process_once(stub, start):
    me = os.getpid()
    shared = [
        Process(me, 100),
        Process(me, 100, mps=True),
        Process(ABSENT_PID, None, graphics=True),
    ]
    instance = MigInstance("MIG-1", 14, 4864, [Process(me, 64)])
    stub.write(
        [
            Gpu("GPU-0", compute_mode=3, processes=shared),
            Gpu("GPU-1", mig_instances=[instance, MigInstance("MIG-2", 14, 4864)]),
        ]
    )
    answer = start({"nvml": NVML}, gpus=GPUS).call("inspect")
    assert (answer["host_pid"], answer["marks"], answer["now"]["error"]) == (True, {}, None)
    whole, partitioned = answer["now"]["gpus"]
    mine = {"pid": me, "name": Path(sys.orig_argv[0]).name, "tenant": "a"}
    unowned = {"pid": ABSENT_PID, "name": None, "tenant": None}
    assert whole == {
        "uuid": "GPU-0",
        "product": "NVIDIA A100-SXM4-40GB",
        "memory_mib": 40960,
        "memory_used_mib": 100,
        "memory_free_mib": 40960 - 512 - 100,
        "compute_mode": 3,
        "mig_enabled": False,
        "mig_instances": [],
        "processes": [
            mine | {"memory_mib": 100, "mps": True, "mig_uuid": None},
            unowned | {"memory_mib": None, "mps": False, "mig_uuid": None},
        ],
    }
    assert (partitioned["mig_enabled"], partitioned["memory_used_mib"]) == (True, 64)
    assert partitioned["mig_instances"] == [
        {"uuid": "MIG-1", "sms": 14, "memory_mib": 4864, "memory_used_mib": 64},
        {"uuid": "MIG-2", "sms": 14, "memory_mib": 4864, "memory_used_mib": 0},
    ]
    assert partitioned["processes"] == [
        mine | {"memory_mib": 64, "mps": False, "mig_uuid": "MIG-1"}
    ]


def test_a_second_snapshot_of_the_same_name_is_ignored(stub, start):
    collector = start({}, gpus={"markers": {}, "host_pid": False})
    for name, memory_mib in (("before", 1), ("before", 2), ("after", 3), (None, 4)):
        stub.write([Gpu("GPU-0", processes=[Process(os.getpid(), memory_mib)])])
        if name:
            collector.call("mark", name=name)
    answer = collector.call("inspect")
    assert {
        name: [(gpu["memory_used_mib"], gpu["processes"]) for gpu in inspection["gpus"]]
        for name, inspection in (answer["marks"] | {"now": answer["now"]}).items()
    } == {"before": [(1, None)], "after": [(3, None)], "now": [(4, None)]}
    assert answer["host_pid"] is False


def test_an_inspection_says_what_it_could_not_see(stub, start):
    calls = ["MemoryInfo", "ComputeMode", "ComputeRunningProcesses"]
    stub.write(
        [
            Gpu("GPU-0", failing={"nvmlDevice": nvml_stub.GPU_IS_LOST}),
            Gpu(
                "GPU-1", failing={f"nvmlDeviceGet{call}": nvml_stub.NO_PERMISSION for call in calls}
            ),
        ]
    )
    now = start({}, gpus=GPUS).call("inspect")["now"]
    [gpu] = now["gpus"]
    assert (now["error"], gpu["uuid"]) == ("GPU 0: NVML: GPU is lost", "GPU-1")
    assert {name for name, value in gpu.items() if value is None} == {
        "memory_mib",
        "memory_used_mib",
        "memory_free_mib",
        "compute_mode",
        "processes",
    }


@pytest.mark.skipif(ctypes.util.find_library("nvidia-ml") is not None, reason="NVML is installed")
def test_without_the_library_there_are_reasons_and_no_crash(start):
    collector = start({"nvml": NVML}, env={}, gpus=GPUS)
    reason = "NVML: NVML Shared Library Not Found"
    assert collector.wait_for_samples(bool)[0]["missing"] == dict.fromkeys(GPU_CEILINGS, reason)
    assert collector.call("inspect")["now"] == {"error": reason, "gpus": []}
    assert collector.call("describe") == {}


def test_an_exporter_that_hangs_holds_up_neither_sampling_nor_inspection(stub, start):
    stub.write([Gpu("GPU-0")])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/metrics"
        sources = {
            "dcgm": {"url": url, "devices": {"GPU-0": "gpu0"}, "period_s": 0.02},
            "cpu": {"device": "host", "cores": [], "markers": {}, "period_s": 0.02},
        }
        collector = start(sources, gpus=GPUS)
        assert [gpu["uuid"] for gpu in collector.call("inspect")["now"]["gpus"]] == ["GPU-0"]
        samples = collector.wait_for_samples(
            lambda got: any(each["device"] == "gpu0" for each in got)
        )
    devices = [each["device"] for each in samples]
    first_scrape = devices.index("gpu0")
    assert devices[:2] == ["host", "host"]
    assert samples[first_scrape]["missing"]["power_w"] == "dcgm-exporter: timed out"


def test_a_cpu_run_needs_no_binding_and_reports_its_clock(start):
    without_site_packages = ["-S"]
    cpu = {"device": "cpu", "cores": [], "markers": {}}
    collector = start({"cpu": cpu}, env={}, python_options=without_site_packages)
    [first, *_] = collector.wait_for_samples(bool)
    assert first["time_ns"] <= collector.call("clock")["time_ns"] <= time.time_ns()
