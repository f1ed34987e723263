"""The programs of a power run, as processes. On a GPU, they meet only the stand-in libraries."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import distribution
from itertools import accumulate

import pytest
from cpu_activity import CpuActivity
from gpu_stress import Pacer
from sources import Missing

from cotenant.common.errors import CotenantError
from cotenant.config.catalogue import Catalogue
from cotenant.config.site import RuntimeOverride
from cotenant.kube.agents import Agent
from cotenant.power.params import KERNELS
from cotenant.power.plan import Stress, plan_power
from cotenant.power.record import pods
from cotenant.power.record.node_meters import NVML_READING, choose_nvml_reading, series_in
from cotenant.power.record.pods import StressRun
from cotenant.power.record.recorder import fetch_samples
from cotenant.stack.pod_software import stress_ng
from tests.gpu import nvml_stub
from tests.gpu.driver import Driver
from tests.gpu.hardware import DEFAULT_COMPUTE_MODE, Grant
from tests.gpu.nvml_stub import Gpu, NvmlStub
from tests.support import real_stack
from tests.support.pod_programs import PROGRAMS

eventually = partial(real_stack.eventually, limit_s=60, pause_s=0.02)
GPU_0, GPU_1 = (f"GPU-{d * 8}-{d * 4}-{d * 4}-{d * 4}-{d * 12}" for d in "01")


@pytest.mark.parametrize("gpu", ["sm_70", "sm_80", "sm_90", "sm_120"])
def test_ptxas_assembles_every_stress_kernel(gpu, tmp_path):
    ptxas = distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    options = ["--gpu-name", gpu, "--warning-as-error", "--verbose", "-o", tmp_path / "cubin"]
    for file, kernels in (("kernels", ["compute", "stream"]), ("tensor", ["tensor"])):
        source = PROGRAMS / f"stress_{file}.ptx"
        done = subprocess.run([ptxas, source, *options], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert all(f"Compiling entry function '{kernel}'" in done.stderr for kernel in kernels)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with Driver(tmp_path_factory.mktemp("driver"), lambda _: Grant(uuids=(GPU_0,))) as driver:
        driver.xids[GPU_0], driver.compute_modes[GPU_0] = [], DEFAULT_COMPUTE_MODE
        yield driver


@pytest.fixture
def stress_run(tmp_path, monkeypatch):
    """A function that makes a `StressRun` whose pod is this machine."""
    monkeypatch.setattr(pods, "PROGRAMS_DIR", PROGRAMS)
    monkeypatch.setattr(pods, "STRESS_SCRIPT", str(PROGRAMS / "stress.sh"))
    monkeypatch.setattr(pods, "WORK_DIR", tmp_path)

    def execute(command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, text=True, timeout=60, **pipes).stdout

    def make(site, program, load, level, **given):
        plan = plan_power(Catalogue(), {"site": site, **given})
        runtimes = dict.fromkeys(["collector", "stress-ng"], RuntimeOverride(program=str(program)))
        device = plan.site.device.model_copy(update={"cores": sorted(os.sched_getaffinity(0))})
        site = plan.site.model_copy(update={"runtimes": runtimes, "devices": [device]})
        run = plan.run.model_copy(update={"site": site})
        plan = plan.model_copy(update={"site": site, "serving": run})
        return StressRun(plan, Stress(load=load, level=level), execute)

    return make


@pytest.fixture
def gpu_run(driver, stress_run, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.folder / "lib"), prepend=os.pathsep)
    yield lambda *stress, **given: stress_run("example-gpu", sys.executable, *stress, **given)
    driver.faults = set()


@pytest.mark.parametrize("load", KERNELS)
def test_each_kernel_runs_until_it_is_stopped_and_leaves_the_gpu(driver, gpu_run, load):
    with (run := gpu_run(load, 100)).running():
        [process] = driver.processes_on(GPU_0)
        eventually(lambda: process.stress_pct()[0])
        eventually(lambda: bool(process.stress_pct()[1]) == (load in ("memory", "mixed")))
    assert run.work() > 0
    assert driver.xids[GPU_0] == []
    eventually(lambda: not driver.processes_on(GPU_0))


def test_a_wrong_result_or_another_gpu_fails_the_stress(driver, gpu_run):
    with pytest.raises(CotenantError, match=rf"(?s)ended early.*has {GPU_0}, not {GPU_1}"):
        gpu_run("compute", 20, device="gpu1").running().__enter__()
    driver.faults = {"wrong_results"}
    with pytest.raises(CotenantError, match=r"(?s)memory at 20 ended early.*gave a sound result"):
        gpu_run("memory", 20).running().__enter__()


def test_the_pacer_fills_its_part_of_a_period_and_never_overshoots_far():
    class Kernel:
        round_s, lengths_s = 1e-8, ()

        def run(self, rounds):
            self.lengths_s += (1e-5 + rounds * self.round_s,)
            return self.lengths_s[-1]

    pacer, periods_s = Pacer(kernel := Kernel(), 40), []
    for kernel.round_s in (1e-8, 3e-8):
        for _ in range(10):
            periods_s.append(pacer.period_s)
            pacer.burst()
        assert kernel.lengths_s[-1] == pytest.approx(0.4 * periods_s[-1], rel=0.01)
    assert max(kernel.lengths_s) < 0.17
    # The periods must vary, or they would keep step with a sensor that reads only a part of every
    # 100 ms.
    phases = {int(40 * end_s) % 4 for end_s in accumulate(periods_s)}
    assert phases == {0, 1, 2, 3}


def test_the_real_stress_ng_works_until_it_is_stopped(stress_run):
    with (run := stress_run("example", stress_ng(), "cpu", 1)).running():
        time.sleep(0.5)
    assert run.work() > 0


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'skipped: no such feature'", r"(?s)ended early with status 0.*no such feature"),
        ("echo dispatching hogs; exec sleep 60", "failed with status 143"),
        (
            "trap 'echo \"x: [1] cpu 0 1.00 0.00\"; exit' TERM; echo dispatching hogs\n"
            "while sleep 0.1; do :; done",
            "cpu at 2 did no work",
        ),
    ],
)
def test_a_stress_that_ends_fails_or_does_nothing_says_so(stress_run, tmp_path, script, message):
    (program := tmp_path / "program").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)

    def stress():
        with (run := stress_run("example", program, "cpu", 2)).running():
            pass
        run.work()

    with pytest.raises(CotenantError, match=message):
        stress()


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    return NvmlStub(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def start(nvml, tmp_path):
    def start(program, **settings):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = free.getsockname()
        settings |= {"port": address[1], "folder": str(tmp_path / "out"), "sys": str(tmp_path)}
        command = [sys.executable, PROGRAMS / program, json.dumps(settings)]
        process = stack.enter_context(subprocess.Popen(command, env=os.environ | nvml.env))
        stack.callback(process.kill)
        agent = Agent(program, lambda: socket.create_connection(address), lambda: None)
        return process, stack.enter_context(closing(agent))

    with ExitStack() as stack:
        yield start


def test_a_gpu_clock_lock_ends_on_expiry_on_exit_or_through_a_later_process(nvml, start):
    nvml.write([Gpu(GPU_0)])
    process, keeper = start("clock_keeper.py", device={"uuid": GPU_0})
    assert keeper.call("describe")["offered_mhz"][::80] == [210, 1410]
    keeper.call("lock", mhz=705, for_s=0.05)
    eventually(lambda: not nvml.locked_mhz())
    with pytest.raises(CotenantError, match="has run out"):
        keeper.call("renew", for_s=60)

    keeper.call("lock", mhz=900, for_s=600)
    assert nvml.locked_mhz() == {GPU_0: 900}
    process.send_signal(signal.SIGTERM)
    process.wait(30)
    assert nvml.locked_mhz() == {}

    process, keeper = start("clock_keeper.py", device={"uuid": GPU_0})
    keeper.call("lock", mhz=900, for_s=600)
    process.kill()
    assert nvml.locked_mhz() == {GPU_0: 900}
    assert start("clock_keeper.py", device={"uuid": GPU_0}, saved={})[0].wait(30) == 0
    assert nvml.locked_mhz() == {}


def test_a_lock_that_is_not_permitted_leaves_nothing_to_restore(nvml, start):
    denied = dict.fromkeys(["nvmlDeviceSetGpu", "nvmlDeviceResetGpu"], nvml_stub.NO_PERMISSION)
    nvml.write([Gpu(GPU_0, failing=denied)])
    _, keeper = start("clock_keeper.py", device={"uuid": GPU_0})
    with pytest.raises(CotenantError, match="Insufficient Permissions"):
        keeper.call("lock", mhz=900, for_s=600)
    assert keeper.call("restore") is None


def test_only_the_devices_cores_are_slowed_and_each_gets_its_own_ceiling_back(start, tmp_path):
    ceilings = {"0 1": 3_000_000, "2": 2_500_000, "3": 3_000_000}
    for number, (cores, khz) in enumerate(ceilings.items()):
        (policy := tmp_path / f"cpufreq/policy{number}").mkdir(parents=True)
        files = {"related_cpus": cores, "scaling_min_freq": 800_000, "scaling_max_freq": khz}
        for name, value in files.items():
            (policy / name).write_text(f"{value}\n")

    def now():
        return [int(file.read_text()) for file in sorted(tmp_path.glob("*/*/scaling_max_freq"))]

    _, keeper = start("clock_keeper.py", device={"cores": [1, 2]})
    assert keeper.call("describe")["offered_mhz"][::16] == [900, 2500]
    keeper.call("lock", mhz=1600, for_s=600)
    assert now() == [1_600_000, 1_600_000, 3_000_000]
    keeper.call("restore")
    assert now() == list(ceilings.values())


@pytest.mark.parametrize(
    ("failing", "gpm", "reading"),
    [
        ([], True, "energy_j"),
        (["nvmlDeviceGetTotalEnergy"], False, "power_w"),
        (["nvmlDeviceGetTotalEnergy", "nvmlDeviceGetPowerUsage"], False, None),
    ],
)
def test_a_gpu_gives_its_best_meter_and_the_features_that_it_has(
    nvml, start, failing, gpm, reading
):
    failing = dict.fromkeys(failing, nvml_stub.NOT_SUPPORTED)
    nvml.write([Gpu(GPU_0, utilization_pct=70, memory_utilization_pct=9, gpm=gpm, failing=failing)])
    sources = {
        "nvml": {"devices": {GPU_0: "gpu0"}, "markers": {}},
        "gpu_activity": {"device": "gpu0", "uuid": GPU_0},
    }
    _, collector = start("power_collector.py", period_s=0.02, sources=sources)
    assert collector.call("describe")["power_limit_w"] == "400"
    eventually(lambda: len(fetch_samples(collector)[0]) > 10)
    samples, _ = fetch_samples(collector)
    assert choose_nvml_reading(samples) == reading
    series = {each.name: each for each in series_in(samples, {NVML_READING: reading})}
    assert ("gpu" in series and series["gpu"].is_counter) == (reading == "energy_j")
    assert ("gpu" in series) == bool(reading)
    assert {name: series[name].values[-1] for name in series if name.endswith("active_pct")} == (
        {"sm_active_pct": 70, "dram_active_pct": 9} if gpm else {}
    )
    assert series["sm_clock_mhz"].values[-1] == 1410


def test_a_cpus_clock_and_counters_are_read_or_missing(tmp_path):
    for core, khz in enumerate([1_000_000, 3_000_000]):
        (tmp_path / f"cpu{core}/cpufreq").mkdir(parents=True)
        (tmp_path / f"cpu{core}/cpufreq/scaling_cur_freq").write_text(f"{khz}\n")
    # `ns` is the kernel's software clock, which needs no hardware counter.
    events = {"ns": (1, 0), "unknown": (1, 999)}
    source = CpuActivity("host", [0, 1], tmp_path, events)
    [first], [second] = source.sample(), source.sample()
    assert first.values["cpu_clock_mhz"] == 2000
    assert isinstance(first.values["unknown"], Missing)
    assert isinstance(
        next(CpuActivity("host", [2], tmp_path, {}).sample()).values["cpu_clock_mhz"], Missing
    )
    if isinstance(first.values["ns"], Missing):
        pytest.skip(f"no counter may be opened here: {first.values['ns'].reason}")
    assert second.values["ns"] > first.values["ns"] > 0
