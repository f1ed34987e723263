"""Runs `power_model` on the embedded node, with a stand-in meter behind a real Prometheus."""

import json
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.airflow_ui import enter_report, logged_in, trigger_by_form
from tests.support.power_jobs import job_rows, step_means
from tests.support.prometheus import (
    CONN_ID,
    IDLE_W,
    QUERIES,
    W_PER_CORE,
    StandInMeter,
    real_prometheus,
)
from tests.support.real_stack import DagRun, eventually
from tests.support.s3 import BUCKET, real_s3

without_rapl = pytest.mark.skipif(
    Path("/sys/devices/virtual/powercap/intel-rapl").exists(), reason="has RAPL"
)
QUICK = {"site": "metered", "idle_s": 3, "stress_s": 3, "rest_s": 0, "row_s": 0.4, "settle_s": 0.5}
FEW_MODELS = {"abs_trainers": ["linear"], "dyn_trainers": ["linear"]}
STRESS = {"loads": ["cpu", "vm-rw"], "workers": [1, 2]}
W_PER_WORKER = 20


class WorkerMeter(StandInMeter):
    """A stand-in meter that adds watts for each stress-ng worker of this stack.

    Its readings therefore follow the load even if other work keeps the machine's cores busy.
    """

    def __init__(self, stack):
        super().__init__()
        self._stack, self._then_s, self._joules = stack, time.monotonic(), 0

    def __call__(self):
        workers, then_s, self._then_s = 0, self._then_s, time.monotonic()
        for process in self._stack.processes("--metrics-brief")[:1]:
            with suppress(psutil.Error, IndexError):
                workers = int(process.cmdline()[-2])
        self._joules += W_PER_WORKER * workers * (self._then_s - then_s)
        first, rest = super().__call__().split("\n", 1)
        name, joules = first.split()
        return f"{name} {float(joules) + self._joules}\n{rest}"


def write_site(stack, name, **power):
    site = stack.site | {"power": {"rapl": False, "prometheus": QUERIES, **power}}
    (stack.home / f"templates/sites/{name}.yaml").write_text(yaml.safe_dump(site))


def set_connection(stack, conn_id, fields):
    stack.http.delete(f"/connections/{conn_id}")
    stack.http.post("/connections", json={"connection_id": conn_id, **fields}).raise_for_status()


@pytest.fixture(scope="module")
def metered(stack, tmp_path_factory):
    with real_prometheus(tmp_path_factory.mktemp("prometheus"), page=WorkerMeter(stack)) as server:
        set_connection(stack, CONN_ID, server.connection)
        write_site(stack, "metered")
        yield
    for site in stack.home.glob("templates/sites/metered*"):
        site.unlink()


@pytest.fixture(autouse=True)
def _leaves_the_node_free(stack):
    yield
    assert stack.leftovers() == []


@pytest.fixture(scope="module")
def recorded(stack, metered):
    run = stack.trigger("power_model", **QUICK, **STRESS, **FEW_MODELS)
    assert run.ending() == "success", job_rows(run)
    return run


def test_stress_ng_and_a_prometheus_meter_give_models(recorded):
    watts, cores = step_means(recorded, "platform"), step_means(recorded, "cpu_used_cores")
    assert [(step["load"], step["level"]) for step in watts] == [
        (None, None),
        *((load, workers) for load in STRESS["loads"] for workers in STRESS["workers"]),
    ]
    for metered, busy in zip(watts, cores, strict=True):
        expected_w = IDLE_W + W_PER_CORE * busy["mean"] + W_PER_WORKER * (busy["level"] or 0)
        assert metered["mean"] == pytest.approx(expected_w, rel=0.15)
    assert all(step["work"] > 0 and step["mean"] > 0.5 for step in cores[1:])
    [power_run] = job_rows(recorded, "power_runs")
    assert (power_run["complete"], power_run["energy_sources"]) == (True, ["prometheus"])
    models = [row for row in job_rows(recorded, "power_models") if row["status"] == "trained"]
    assert {row["output"] for row in models} == {"AbsPower", "DynPower"}
    assert "third_party" in {row["feature_group"] for row in models}
    assert job_rows(recorded)[0]["status"] == "succeeded"


@pytest.mark.long
@without_rapl
def test_what_is_typed_into_the_form_is_planned_and_the_run_has_a_report(stack):
    with logged_in(stack) as browser:
        run = DagRun(stack, "power_model", trigger_by_form(browser, stack, "power_model", idle_s=7))
        run.ending()
        [job] = job_rows(run)
        assert (job["settings"]["idle_s"], job["settings"]["stress_s"]) == (7, 30)
        browser.get(f"{stack.url}/dags/power_model/runs/{run.run_id}")
        browser.one("//a[normalize-space()='Report']").click()
        enter_report(browser)
        assert "has no meter" in browser.one("header").text


@pytest.mark.long
@without_rapl
def test_a_node_without_a_meter_is_refused_before_any_stress(stack):
    done = stack.command("run", "power_model", "--set", "site=embedded", "--wait", expect=1)
    for phrase in ("preflight", "has no meter", "no RAPL counters", "power.prometheus.meters"):
        assert phrase in done.stderr
    [job] = stack.rows("SELECT * FROM results.node_jobs ORDER BY started_at DESC LIMIT 1")
    files = stack.rows("SELECT name FROM results.node_job_files WHERE job_id = %s", job["job_id"])
    assert "manifests/collector.json" in str(files)
    assert "stress" not in str(files)
    assert not stack.rows("SELECT FROM results.power_runs WHERE job_id = %s", job["job_id"])


@pytest.mark.long
def test_every_default_load_runs_and_none_enters_a_ranking(stack, metered):
    runs = stack.rows("SELECT count(*) FROM results.runs")
    conf = QUICK | {"workers": [1], "concurrency": [1, 2], "model": "nimble", "stress_s": 6}
    run = stack.trigger("power_model", **conf | {"rest_s": 1, "isolator": "trainer"}, **FEW_MODELS)
    assert run.ending() == "success", job_rows(run)
    steps = step_means(run, "cpu_used_cores")
    loads = ["cpu", "branch", "regs", "l1cache", "cache", "stream", "vm-rw", "serving", "serving"]
    assert [step["load"] for step in steps[1:]] == loads
    assert all(step["work"] > 0 and step["mean"] > 0.5 for step in steps[1:])
    background = stack.rows(
        """SELECT step, avg(feature_value) AS cores FROM results.power_samples
           WHERE job_id = %s AND scope = 'background' GROUP BY step""",
        steps[0]["job_id"],
    )
    others = {row["step"]: row["cores"] for row in background}
    assert all(others[step["step"]] < step["mean"] - 0.02 for step in steps[1:])
    assert stack.rows("SELECT count(*) FROM results.runs") == runs


def test_retraining_takes_no_lease_and_a_failed_publish_can_be_rerun_alone(
    stack, recorded, tmp_path
):
    [first] = job_rows(recorded)
    write_site(stack, "metered", store={"conn_id": "models", "bucket": BUCKET}, machine_id="m1")
    # This lease never expires, so a run that asked for the node would wait forever.
    lease = {"metadata": {"name": stack.site["node"], "namespace": "cotenant-system"}}
    held = {"holderIdentity": "x", "leaseDurationSeconds": 10**9}
    stack.cluster.write_lease(lease | {"spec": held | {"renewTime": "2020-01-01T00:00:00.000001Z"}})
    try:
        with real_s3(tmp_path) as s3:
            set_connection(stack, "models", s3.connection | {"password": "wrong"})
            conf = {"retrain_from": str(first["job_id"])[:8], "isolator": "min", "row_s": 0.4}
            run = stack.trigger("power_model", **conf, **FEW_MODELS)
            assert run.ending() == "failed"
            assert job_rows(run)[0]["failure"].startswith("publish: ")
            models = job_rows(run, "power_models")
            assert "min" in {row["isolator"] for row in models}

            set_connection(stack, "models", s3.connection)
            run.clear("publish")
            assert run.ending() == "success"
            assert any(name.endswith(".json") for name in s3.files())
    finally:
        stack.cluster.delete_lease(stack.cluster.lease("cotenant-system", stack.site["node"]))
        write_site(stack, "metered")
    [job] = job_rows(run)
    assert (job["status"], job["site"], job["attempt"]) == ("succeeded", "metered", 1)
    assert job_rows(run, "power_models") == models
    assert job_rows(run, "power_runs")[0]["recorded_by"] == first["job_id"]
    assert job_rows(run, "node_job_files") == []


@pytest.mark.long
def test_a_stress_that_dies_fails_its_step_and_the_earlier_steps_are_kept(stack, metered):
    run = stack.trigger(
        "power_model", **QUICK | {"loads": ["cpu"], "workers": [1, 2], "stress_s": 6}
    )
    run.await_task("stress", "running")
    workers = eventually(lambda: stack.processes("--cpu 2"), pause_s=0.3)
    eventually(lambda: stack.processes("stress-ng-cpu"), pause_s=0.3)
    for process in stack.processes("--cpu 2") or workers:
        if process.name().startswith("stress-ng"):
            process.kill()
    assert run.ending() == "failed"
    assert "The stress cpu at 2 ended early with status 137" in job_rows(run)[0]["failure"]
    assert [step["level"] for step in step_means(run, "platform")] == [None, 1]
    assert job_rows(run, "power_runs")[0]["complete"] is False


@pytest.mark.long
def test_a_recording_whose_task_is_killed_starts_again_and_can_be_stopped(stack, metered):
    run = stack.trigger("power_model", **QUICK | {"loads": ["cpu"], "workers": [1], "stress_s": 60})
    run.await_task("stress", "running")
    psutil.Process(run.get("/taskInstances/stress")["pid"]).kill()
    eventually(lambda: job_rows(run)[0]["attempt"] == 2)
    run.await_task("stress", "running")
    stack.command("stop")
    [job] = job_rows(run)
    assert (job["status"], job["attempt"]) == ("stopped", 2)
    assert "stopped before its models" in job["failure"]


@pytest.mark.long
def test_clock_steps_on_a_node_without_cpufreq_are_refused(stack, metered):
    if Path("/sys/devices/system/cpu/cpufreq/policy0").exists():
        pytest.skip("this would change the clocks of the machine")
    write_site(stack, "metered_clocks", may_lock_clocks=True, cpu_counters=True)
    stack.command("up")  # `up` grants the site the right to change its node.
    run = stack.trigger("power_model", **QUICK | STRESS | {"site": "metered_clocks"}, clock_steps=1)
    assert run.ending() == "failed"
    assert run.tasks()["try_loads"] == "failed"
    assert "the node has no cpufreq" in job_rows(run)[0]["failure"]
    assert "cotenant/" not in json.dumps(stack.cluster.node(stack.site["node"])["metadata"])
