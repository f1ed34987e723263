"""`demo` on a machine that has only NVIDIA's driver, which the stand-in plays.

The stack, the node and conda-forge's CUDA build of llama.cpp are real. The server computes on the
CPU, so no timing here says anything about a GPU.
"""

import json
import shutil

import pytest

from tests.gpu.machine import GpuMachine
from tests.support.real_stack import SHORT, RealStack

pytestmark = pytest.mark.long

MODES = ["exclusive", "mps", "native_pair"]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    stack = RealStack(tmp_path_factory.mktemp("machine") / "my home")
    shutil.rmtree(stack.home / "templates")
    with GpuMachine() as stack.machine, pytest.MonkeyPatch.context() as patch:
        for name, value in stack.machine.env.items():
            patch.setenv(name, value)
        try:
            short = (f"--set={key}={value}" for key, value in (SHORT | {"duration_s": 20}).items())
            stack.demo = stack.command("demo", *short)
            stack.up()
            yield stack
        finally:
            stack.command("down")


def test_the_demo_verifies_and_compares_three_modes(stack):
    assert "The demo runs on GPU 0" in stack.demo.stderr
    assert all(mode in stack.demo.stdout for mode in MODES)
    runs = stack.rows("SELECT mode, site, status, verified FROM results.runs ORDER BY mode")
    assert [tuple(run.values()) for run in runs] == [
        (mode, "embedded-gpu", "succeeded", True) for mode in MODES
    ]
    points = stack.rows("SELECT tokens_per_s FROM results.points")
    assert [point["tokens_per_s"] > 0 for point in points] == [True] * 3


def test_the_checks_that_rest_on_pids_were_made(stack):
    held = stack.rows("SELECT DISTINCT check_name FROM results.evidence WHERE verdict = 'holds'")
    assert {"no_foreign_process", "mps_client"} <= {row["check_name"] for row in held}


def test_nothing_is_left_on_the_gpus(stack):
    assert (stack.machine.driver.processes, stack.machine.driver.mps.daemons) == ([], [])
    assert stack.leftovers() == []


def test_doctor_proves_the_modes_with_pods(stack):
    options = ["--site=embedded-gpu", "--set=model=smollm2-135m", f"--set=modes={MODES}"]
    found = json.loads(stack.command("doctor", *options, "--format=json").stdout)
    results = {row["check"]: row["result"] for row in found}
    assert [results[f"mode {mode}"] for mode in MODES] == ["ok"] * 3, found
