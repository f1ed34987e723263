"""Runs the two simulation sweep DAGs on the real Airflow."""

import json
import os

import psutil
import pytest

from cotenant.planning.params import examples_folder
from tests.support.airflow_ui import enter_report, logged_in, trigger_by_form
from tests.support.made_up_simulations import BURST, PLACE, figures_in_process, stored_figures
from tests.support.real_stack import DagRun, eventually


def row_of(stack, run):
    query = "SELECT * FROM results.simulations WHERE dag_run_id = %s"
    return next(iter(stack.rows(query, run.run_id)), {})


def test_both_dags_give_the_same_results_as_an_in_process_sweep(stack):
    bursts = stack.trigger("burst_sweep", **BURST, batches=2)
    files = {name: os.path.relpath(examples_folder() / f"{name}.csv") for name in ("nodes", "pods")}
    given = PLACE | files | {"batches": 2}
    settings = [f"--set={name}={json.dumps(value)}" for name, value in given.items()]
    done = stack.command("run", "placement_sweep", *settings, "--wait", "--format", "json")
    assert [row["policy"] for row in json.loads(done.stdout)] == PLACE["policy"]
    assert bursts.ending() == "success"
    assert bursts.get("/taskInstances/simulate/listMapped")["total_entries"] == 2
    assert stored_figures(stack, bursts.run_id) == figures_in_process("burst_sweep", BURST)
    *_, placement = stack.rows(
        "SELECT * FROM results.simulations WHERE kind = 'place' ORDER BY ended_at"
    )
    assert stored_figures(stack, placement["dag_run_id"]) == figures_in_process(
        "placement_sweep", PLACE
    )
    tab = stack.http.get(f"{stack.url}/cotenant/dags/burst_sweep/runs/{bursts.run_id}")
    assert "Cost against waiting (simulated)" in tab.text


@pytest.mark.long
def test_a_sweep_survives_a_killed_batch_and_resumes_after_a_stop(stack):
    given = {"total_jobs": 200_000, "waiting_factor": list(range(1, 81))}
    run = stack.trigger("burst_sweep", **given, batches=1, workers=1)

    def stored():
        return row_of(stack, run).get("stored_cases", 0)

    def timings():
        query = """SELECT case_number, figures ->> 'jobs_per_s' AS speed
            FROM results.simulation_cases WHERE simulation_id = %s"""
        return {tuple(r.values()) for r in stack.rows(query, row_of(stack, run)["simulation_id"])}

    eventually(stored, limit_s=120, pause_s=0.2)
    psutil.Process(run.get("/taskInstances/simulate/0")["pid"]).kill()
    eventually(lambda: run.tasks()["simulate"] == "up_for_retry", pause_s=0.1)
    first = timings()
    eventually(lambda: stored() > len(first), pause_s=0.2)
    log = str(run.get("/taskInstances/simulate/logs/2?map_index=0")["content"])
    assert f"{80 - len(first)} of this batch's 80 cases are missing" in log

    assert "stopped. It was stopped" in stack.command("stop").stdout
    assert run.ending() == "failed"
    assert "of 80 cases" in row_of(stack, run)["failure"]
    run.clear("simulate")
    eventually(lambda: row_of(stack, run)["status"] == "succeeded")
    assert run.ending() == "success"
    assert first < timings()
    assert stored_figures(stack, run.run_id) == figures_in_process("burst_sweep", given)


@pytest.mark.long
def test_a_file_outside_the_input_folders_fails_the_first_task_at_once(stack, tmp_path):
    (tmp_path / "private.csv").write_text("first,secret\n1,2\n")
    run = stack.trigger("burst_sweep", jobs=str(tmp_path / "private.csv"))
    assert (run.ending(), row_of(stack, run)) == ("failed", {})
    assert run.get("/taskInstances/validate")["try_number"] == 1
    assert "there is no file" in run.log("validate")


@pytest.mark.long
def test_both_forms_run_and_their_runs_have_a_report(stack):
    form_values = {"placement_sweep": {"repeats": 1}, "burst_sweep": {"cluster_size": "60, 64"}}
    with logged_in(stack) as browser:
        for dag_id, fields in form_values.items():
            run = DagRun(stack, dag_id, trigger_by_form(browser, stack, dag_id, **fields))
            assert run.ending() == "success"
            assert stored_figures(stack, run.run_id) == figures_in_process(dag_id, fields)
            browser.get(f"{stack.url}/dags/{dag_id}/runs/{run.run_id}")
            browser.one("//a[normalize-space()='Report']").click()
            enter_report(browser)
            assert "(simulated)" in browser.one("figure svg").text
            browser.switch_to.default_content()
