"""The fault agent's logic against the stand-in's driver library. None of this runs on a GPU."""

import os
import subprocess
import time
from importlib.metadata import distribution

import numpy as np
import pytest
from cuda_work import BLOCKS, THREADS, expected_sum
from mps_daemon import Daemon

from cotenant.benchmark.faults.verdicts import LOOP_OUTPUT, Proof, prove
from tests.gpu.driver import Driver
from tests.gpu.hardware import Grant, gpu_uuid
from tests.node.harness import eventually
from tests.support.fault_agents import Agents, begin, commit, facts_of, harms
from tests.support.pod_programs import PROGRAMS


@pytest.fixture
def driver(tmp_path, monkeypatch):
    with Driver(tmp_path / "driver", lambda _: Grant(uuids=(gpu_uuid(0),))) as driver:
        monkeypatch.setenv("PATH", str(driver.folder / "bin"), prepend=os.pathsep)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.folder / "lib"), prepend=os.pathsep)
        yield driver


@pytest.fixture
def agents(driver, tmp_path):
    with Agents(tmp_path, "gpu") as agents:
        yield agents


def start_mps(agents, folder, version=2):
    tenant = {"name": "t", "thread_pct": None, "memory_limit_mib": None, "chunks": None}
    gpus = [{"uuid": gpu_uuid(0), "tenants": [tenant]}]
    pipes = str(folder / "pipes")
    daemon = Daemon({"folder": folder, "pipe_dir": pipes, "version": version, "gpus": gpus})
    agents.callback(daemon.stop)
    agents.env = {"CUDA_MPS_PIPE_DIRECTORY": daemon.start({})["tenants"]["t"]["pipe_dir"]}
    return daemon


def trial(agents, fault, daemon=None):
    loop = agents.loop()
    others = daemon.clients({})["pids"] if daemon else []
    offender = agents.offender(fault)
    injected_ns = begin(loop)

    def terminate():
        daemon.terminate({"pids": list(set(daemon.clients({})["pids"]) - set(others))})

    facts = commit(offender, fault, terminate)
    return prove(fault, facts, None), harms(loop, injected_ns, LOOP_OUTPUT)["loop"]


@pytest.mark.parametrize("gpu", ["sm_60", "sm_80", "sm_90", "sm_120"])
def test_ptxas_assembles_every_kernel(gpu, tmp_path):
    ptxas = distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    source = PROGRAMS / "fault_kernels.ptx"
    options = ["--gpu-name", gpu, "--warning-as-error", "--verbose", "-o", tmp_path / "cubin"]
    done = subprocess.run([ptxas, source, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for kernel in ("mix", "sweep", "write_to", "trap_if", "fail_assert_if"):
        assert f"Compiling entry function '{kernel}'" in done.stderr


@pytest.mark.parametrize(("seed", "rounds"), [(0, 1), (7, 2), (2**32 - 5, 301)])
def test_the_expected_sum_is_that_of_doing_every_round(seed, rounds):
    values = np.arange(BLOCKS * THREADS, dtype=np.uint32) + np.uint32(seed)
    for _ in range(rounds):
        values = values * np.uint32(1664525) + np.uint32(1)
    assert expected_sum(seed, rounds) == values.sum(dtype=np.uint32)


@pytest.mark.parametrize(
    ("fault", "observed"),
    [
        ("oom", "CUDA_ERROR_OUT_OF_MEMORY (2)"),
        ("illegal_address", "CUDA_ERROR_ILLEGAL_ADDRESS (700)"),
        ("trap", "CUDA_ERROR_LAUNCH_FAILED (719)"),
        ("device_assert", "CUDA_ERROR_ASSERT (710)"),
        ("kill_busy", "signal 9 (Killed) with work in flight"),
        ("compute_hog", "busy for"),
        ("memory_hog", "over 39424 MiB"),
    ],
)
def test_each_fault_leaves_its_proof_and_a_plain_neighbour_lives(agents, fault, observed):
    proof, harm = trial(agents, fault)
    assert proof.fired
    assert observed in proof.observed
    assert (harm.survived, harm.failed_requests, harm.wrong_outputs) == (True, 0, 0)


@pytest.mark.parametrize(
    ("fault", "version", "code"),
    [
        ("illegal_address", 2, 700),
        ("kill_busy", 2, 700),
        ("terminate_busy", 2, None),
        ("terminate_busy", 3, None),
        ("compute_hog", 2, None),
    ],
)
def test_under_mps_a_neighbours_own_error_is_recorded(agents, tmp_path, fault, version, code):
    proof, harm = trial(agents, fault, start_mps(agents, tmp_path, version))
    assert (proof.fired, harm.survived, harm.error_code) == (True, code is None, code)


def test_a_pod_that_is_deleted_in_mid_work_finishes_its_kernels_first(agents, driver, tmp_path):
    start_mps(agents, tmp_path)
    loop, hog = agents.loop(), agents.offender("compute_hog")
    begin(loop)
    hog.call("inject")
    eventually(lambda: facts_of(hog).busy_ns, "it is busy")
    for each in (hog, loop):
        each.process.terminate()
        each.process.wait()
    eventually(lambda: not driver.processes, "the driver has seen them go")
    assert driver.xids[gpu_uuid(0)] == []


def test_a_fault_that_does_not_fire_has_no_proof(agents, driver):
    driver.faults = {"faults_do_nothing"}
    proof, harm = trial(agents, "trap")
    assert (proof, harm.survived) == (Proof(False, "it exited with code 0"), True)


def test_a_wrong_result_is_counted_and_stops_an_offender_from_starting(agents, driver):
    loop = agents.loop()
    injected_ns = begin(loop)
    driver.faults = {"wrong_results"}
    facts = facts_of(agents.offender("trap"))
    assert not facts.armed
    assert "wrong result" in facts.error
    driver.faults = set()
    harm = harms(loop, injected_ns, LOOP_OUTPUT)["loop"]
    assert (harm.effect, harm.failed_requests) == ("disturbed", 0)
    assert 0 < harm.recovery_s < (time.time_ns() - injected_ns) / 1e9
