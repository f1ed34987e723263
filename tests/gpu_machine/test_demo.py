"""Runs `cotenant demo` on a machine that has only NVIDIA's driver, here a stand-in.

The stack, the node and conda-forge's CUDA build of llama.cpp are real. The server computes on the
CPU, so no timing here says anything about a GPU.
"""

import shutil
from pathlib import Path

import pytest
import yaml

from cotenant.config.catalogue import Catalogue
from cotenant.config.templates import Engine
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


def test_every_reply_has_the_length_that_was_asked_for(stack):
    lengths = stack.rows("SELECT DISTINCT output_tokens FROM results.requests")
    assert lengths == [{"output_tokens": SHORT["output_tokens"]}]


def test_the_checks_that_need_process_ids_hold(stack):
    held = stack.rows("SELECT DISTINCT check_name FROM results.evidence WHERE verdict = 'holds'")
    assert {"no_foreign_process", "mps_client"} <= {row["check_name"] for row in held}


def test_nothing_is_left_on_the_gpus(stack):
    assert (stack.machine.driver.processes, stack.machine.driver.mps.daemons) == ([], [])
    assert stack.leftovers() == []
    # The stand-in's nvidia-smi refuses every setting, and clocks are all that its NVML can set.
    assert stack.machine.locked_mhz() == {}


def test_a_server_that_falls_back_to_the_cpu_yields_no_result(stack):
    """Trigger the run over REST, so that the run and not the CLI installs the missing engine."""
    args = Catalogue().get(Engine, "llamacpp").args
    lenient = [word.replace("'--device', 'CUDA0', ", "") for word in args]
    assert lenient != args
    env = {"STAND_IN_CUDA_FAILS": "1"}
    stack.copy_template("engines/llamacpp", "lenient", args=lenient, env=env)
    stack.up()
    site = yaml.safe_load((stack.home / "templates/sites/embedded-gpu.yaml").read_text())
    shutil.rmtree(Path(site["runtimes"]["lenient"]["program"]).parent)

    conf = SHORT | {"site": "embedded-gpu", "model": "smollm2-135m", "engine": "lenient"}
    run = stack.trigger("bench_exclusive", **conf)
    assert run.ending() == "failed"
    [stored] = run.stored()
    assert "NVML shows no process of it" in stored["failure"]
    assert (stored["status"], run.stored("points")) == ("failed", [])
