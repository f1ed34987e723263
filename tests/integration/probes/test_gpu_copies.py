"""The probe gpu-bandwidth against a stand-in GPU whose copies take a set time.

No real GPU is measured here.
"""

import itertools
import os
import sys

import probe_gpu_copies
import pytest

from cotenant.config.probe_templates import Probe
from tests.gpu.driver import Driver
from tests.gpu.hardware import Grant, gpu_uuid
from tests.gpu.kernels import COPY_BYTES_PER_S
from tests.support.probe_runs import STAND_IN_SAMPLE, LocalRun


@pytest.fixture
def run(tmp_path, catalogue):
    def run(options, cap_mib=None):
        grant = Grant(uuids=(gpu_uuid(1),), cap_mib=cap_mib)
        with Driver(tmp_path / "driver", lambda _: grant) as driver:
            env = {
                "LD_LIBRARY_PATH": f"{driver.folder}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"
            }
            probe = catalogue.get(Probe, "gpu-bandwidth")
            return LocalRun(tmp_path / "work", probe, options, env, program=sys.executable).finish()

    return run


def test_each_copy_is_waited_for(run):
    found = run({"size_mib": [1, 16], "copies": 3})
    assert (found.summary.status, len(found.readings)) == ("succeeded", 8)
    assert {reading.labels["gpu"] for reading in found.readings} == {gpu_uuid(1)}
    assert all(0 < reading.value <= COPY_BYTES_PER_S / 1e9 for reading in found.readings)
    if os.environ.get("RECORD_PROBE_LOGS"):
        note = b"From the tests' stand-in for a GPU. Its figures say nothing about any hardware.\n"
        STAND_IN_SAMPLE.write_bytes(note + found.log)


def test_a_full_gpu_fails_with_the_cuda_error(run):
    found = run({"size_mib": [1024]}, cap_mib=2048)
    assert (found.readings, "CUDA_ERROR_OUT_OF_MEMORY" in found.summary.failure) == ([], True)


def test_speed_is_bytes_over_the_median_time_without_the_warm_up(monkeypatch):
    class Idle:
        def allocate(self, _):
            return 0

        def call(self, *_):
            pass

    clock = itertools.cycle([0, 50, 0, 0.001, 0, 0.002, 0, 9])
    monkeypatch.setattr(probe_gpu_copies.time, "perf_counter", lambda: next(clock))
    speeds = [result["median_gb_per_s"] for result in probe_gpu_copies.measure(Idle(), 3, [4])]
    assert speeds == [pytest.approx(2.097152)] * 4
