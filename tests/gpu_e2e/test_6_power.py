"""Runs `power_model` on the stand-in GPUs, whose watts are a formula. No real GPU is involved."""

import json
from contextlib import suppress

import psutil
import pytest

from cotenant.kube.lease import LEASE_NAMESPACE
from cotenant.kube.node.clock_lock import CLOCKS_ANNOTATION
from tests.gpu.nvml_view import made_up_power_w
from tests.support.power_jobs import job_rows, step_means
from tests.support.real_stack import eventually

pytestmark = pytest.mark.long
QUICK = {"site": "clocked", "model": "tiny", "idle_s": 3, "stress_s": 4, "rest_s": 1}
ENDLESS = QUICK | {"loads": ["compute"], "duty_cycles": [50], "stress_s": 10, "clock_steps": 1}
LOWEST_MHZ = 570


@pytest.fixture(autouse=True)
def _clocked_site(stack):
    stack.copy_site("clocked", power={"may_lock_clocks": True})
    stack.gpu.power_follows_load = True
    yield
    stack.gpu.power_follows_load = False
    (stack.home / "templates/sites/clocked.yaml").unlink()
    assert stack.gpu.locked_mhz == {}


def start_run_with_locked_clock(stack):
    """Start a power run, and return it once it stresses the GPU at the lowest locked clock."""
    run = stack.trigger("power_model", **ENDLESS)
    run.await_task("stress", "running")
    eventually(lambda: stack.gpu.locked_mhz == {stack.gpu.uuids[0]: LOWEST_MHZ}, pause_s=0.2)
    assert CLOCKS_ANNOTATION in stack.cluster.node(stack.node.name)["metadata"]["annotations"]
    return run


def kill_clock_keeper(stack):
    """Kill the pod program that holds the GPU's clock lock."""
    node = json.loads(stack.node.kubeconfig.with_name("node.pid").read_text())["pid"]
    for process in psutil.Process(node).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "clock_keeper.py" in " ".join(process.cmdline()):
                return process.kill()
    raise AssertionError("clock_keeper.py is not running")


def test_kernels_and_serving_at_two_clocks_give_a_model_that_passes_the_gate(stack):
    conf = {"device": "gpu1", "duty_cycles": [30, 100], "concurrency": [2], "clock_steps": 1}
    run = stack.trigger("power_model", **QUICK, **conf, row_s=0.4)
    assert run.ending() == "success", job_rows(run)
    names = ("gpu", "utilization_pct", "memory_utilization_pct", "sm_clock_mhz")
    steps = list(zip(*(step_means(run, name) for name in names), strict=True))
    kernels = [
        (load, duty) for load in ("compute", "tensor", "memory", "mixed") for duty in (30, 100)
    ]
    assert [(s["load"], s["level"], s["locked_core_mhz"]) for s, *_ in steps] == [
        *((*each, mhz) for mhz in (None, LOWEST_MHZ) for each in [(None, None), *kernels]),
        (None, None, None),
        *(("serving", 2, mhz) for mhz in (None, LOWEST_MHZ)),
    ]
    for power, *features in steps:
        assert power["mean"] == pytest.approx(made_up_power_w(*(f["mean"] for f in features)), 0.2)
        assert features[2]["mean"] == pytest.approx(power["locked_core_mhz"] or 1410, rel=0.3)
    # Use each load's first step, since the stand-in reports a GPU with a loaded model as busy.
    busy = {(step["load"], step["level"]): step["mean"] for _, step, *_ in reversed(steps)}
    # On a busy machine, the calls to the stand-in take up a part of each period.
    assert busy[None, None] < busy["tensor", 30] < 40 < busy["tensor", 100]
    [recording] = job_rows(run, "power_runs")
    assert recording["node_type"] == "NVIDIA A100-SXM4-40GB, 400 W"
    assert (recording["machine_spec"]["gpu_uuid"], recording["flags"]) == (stack.gpu.uuids[1], {})
    chosen = [row for row in job_rows(run, "power_models") if row["chosen"]]
    assert {row["output"] for row in chosen} == {"AbsPower", "DynPower"}


def test_the_teardown_restores_a_clock_whose_keeper_was_killed(stack):
    run = start_run_with_locked_clock(stack)
    kill_clock_keeper(stack)
    assert run.ending() == "failed"
    assert "The pod of clocks failed" in job_rows(run)[0]["failure"]
    assert run.tasks()["teardown"] == "success"
    assert {step["locked_core_mhz"] for step in job_rows(run, "power_steps")} == {None}


def test_the_janitor_restores_a_clock_after_the_run_and_its_keeper_have_died(stack):
    run = start_run_with_locked_clock(stack)
    task = psutil.Process(run.get("/taskInstances/stress")["pid"])
    task.suspend()
    kill_clock_keeper(stack)
    rest = "verdict publish train isolate extract teardown collect serve stress"
    for path in (f"{run.path}/taskInstances/{task_id}" for task_id in rest.split()):
        stack.http.patch(path, json={"new_state": "success"}).raise_for_status()
    task.kill()
    run.ending()
    lease = stack.cluster.lease(LEASE_NAMESPACE, stack.node.name)
    stack.cluster.write_lease(lease | {"spec": lease["spec"] | {"leaseDurationSeconds": 1}})
    assert stack.gpu.locked_mhz
    eventually(
        lambda: stack.trigger("janitor").ending() == "success" and not stack.leftovers(), 120
    )
    assert job_rows(run)[0]["status"] == "stopped"


@pytest.mark.parametrize(
    ("fault", "task", "message"),
    [
        ("foreign_process", "preflight", "gpu0 is in use by stray-trainer"),
        ("wrong_results", "try_loads", "threads gave a sound result"),
    ],
)
def test_a_gpu_that_is_in_use_or_computes_wrongly_gets_no_stress(stack, fault, task, message):
    stack.gpu.faults = {fault}
    run = stack.trigger("power_model", **QUICK)
    assert run.ending() == "failed"
    assert run.tasks()[task] == "failed"
    assert message in job_rows(run)[0]["failure"]
    assert job_rows(run, "power_steps") == []


def test_a_meter_that_ignores_the_load_is_refused(stack):
    stack.gpu.power_follows_load = False
    run = stack.trigger("power_model", **QUICK, loads=["compute"], duty_cycles=[100])
    assert run.ending() == "failed"
    assert "reads 300 W whatever the load" in job_rows(run)[0]["failure"]
    assert job_rows(run, "power_models") == []
