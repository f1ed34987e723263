"""Checks that a running study keeps its original templates when their files change or vanish."""

import pytest
import yaml

from tests.support.airflow_ui import logged_in, trigger_by_form
from tests.support.real_stack import NIMBLE, PLANTED, DagRun

pytestmark = pytest.mark.long


def test_a_study_is_unaffected_by_changes_to_its_mode_site_suite_and_workload(stack):
    folder = stack.home / "templates"
    workload = yaml.safe_load((folder / "workloads/nimble.yaml").read_text())
    (folder / "workloads/temporary.yaml").write_text(yaml.safe_dump(workload))
    site = stack.site | {"env": stack.site.get("env", {}) | {"REGION": "first-region"}}
    site.pop("name", None)
    (folder / "sites/temporary.yaml").write_text(yaml.safe_dump(site))
    stack.copy_template("suites/thorough", "temporary")
    stack.copy_template("modes/cpu_exclusive", "temporary")
    stack.up()
    form_values = NIMBLE | dict.fromkeys(["site", "suite", "model"], "temporary")
    form_values |= {"concurrency": 2, "trials": 1, "rounds": 2}
    with logged_in(stack) as browser:
        run_id = trigger_by_form(
            browser, stack, "compare_modes", modes=["temporary"], **form_values
        )
    study = DagRun(stack, "compare_modes", run_id)
    study.await_task("validate", "success")
    variables = stack.http.get("/variables?variable_key_pattern=cotenant_secrets").json()[
        "variables"
    ]
    assert {each["value"] for each in variables} == {"***"}

    for kind in ("modes", "sites", "suites"):
        (folder / kind / "temporary.yaml").unlink()
    edited = workload | {"args": [*workload["args"], "--no-such-flag"], "env": {}}
    (folder / "workloads/temporary.yaml").write_text(yaml.safe_dump(edited))
    ending = study.ending()
    (folder / "workloads/temporary.yaml").unlink()

    runs = stack.rows("SELECT * FROM results.runs WHERE mode = 'temporary'")
    assert ending == "success", [run["failure"] for run in runs]
    assert [run["settings"]["trials"] for run in runs] == [1, 1]
    assert len({run["settings"]["seed"] for run in runs}) == 2
    left = stack.http.get("/variables?variable_key_pattern=cotenant_secrets").json()["variables"]
    assert len(left) == len(variables) - 1
    assert PLANTED not in study.log("validate")
