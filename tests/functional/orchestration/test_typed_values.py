"""What is typed in a form is used, whatever it equals, and an empty field follows the suite."""

import copy
from types import SimpleNamespace

import pytest

from cotenant.benchmark.plan.build import plan_run
from cotenant.benchmark.plan.settings import FORM_MARKER, default_params
from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue
from cotenant.config.params import RunParams
from cotenant.orchestration.task_context import given_params
from cotenant.study.plan.build import plan_study
from tests.functional.orchestration.test_dags import load_dags

BUSY_SUITE = """
description: Sets all that a suite can, each to something unusual.
concurrency: [6]
trials: 4
duration_s: 40
input_tokens: 50
output_tokens: 60
arrival: bursty
rates: [2]
burstiness: 0.5
load_split: [3, 1]
faults: [oom]
fault_trials: 5
"""


@pytest.fixture(scope="module")
def dags():
    return load_dags()


def submitted(dag, **typed):
    """Send every field as Airflow's form does, through Airflow's own check of the params."""
    conf = dag.params.dump() | typed
    for name, value in conf.items():
        copy.deepcopy(dag.params.get_param(name)).resolve(value)
    return given_params({"dag": dag, "dag_run": SimpleNamespace(conf=conf)})


def test_no_value_of_any_form_is_dropped(dags):
    for dag in dags.values():
        shown = {name: value for name, value in dag.params.dump().items() if value is not None}
        shown.pop(FORM_MARKER, None)
        assert submitted(dag) == shown, dag.dag_id


@pytest.mark.parametrize("dag_id", ["bench_cpu_shared", "compare_modes"])
@pytest.mark.parametrize(
    "name", ["concurrency", "trials", "duration_s", "input_tokens", "output_tokens", "arrival",
             "burstiness", "load_split", "faults", "fault_trials"]
)  # fmt: skip
def test_a_typed_value_beats_the_suite_although_it_is_the_usual_one(
    dags, own_templates, dag_id, name
):
    own_templates("suites/busy.yaml", BUSY_SUITE)
    usual = getattr(default_params(Catalogue()), name)

    def planned(**typed):
        if dag_id == "compare_modes":
            typed["modes"] = ["cpu_shared"]
        given = submitted(dags[dag_id], site="example", suite="busy", **typed)
        if dag_id == "compare_modes":
            return getattr(plan_study(Catalogue(), given).plans["cpu_shared"].params, name)
        return getattr(plan_run(Catalogue(), "cpu_shared", given).params, name)

    assert planned(**{name: usual or ["none"]}) == usual
    assert planned() != usual


def test_typed_values_beat_a_suites_arms_and_empty_fields_leave_them(dags):
    def arms(**typed):
        given = submitted(dags["compare_modes"], site="example-gpu", suite="standard", **typed)
        plans = plan_study(Catalogue(), given).plans.values()
        return {(plan.params.memory_use, plan.params.execution, plan.params.gpus) for plan in plans}

    assert arms(memory_use=0.85, execution="graph", gpus=1) == {(0.85, "graph", 1)}
    assert arms() >= {(0.9, "eager", 2), (0.85, "graph", 2)}


def test_an_untouched_form_lets_a_grid_sweep_any_param_and_a_search_choose_the_tenants(dags):
    dag = dags["compare_modes"]
    assert submitted(dag).keys() & RunParams.model_fields.keys() == set()
    search = {"max_tenants": 2, "slo_ttft_ms": 100, "concurrency": 1, "modes": ["cpu_shared"]}
    assert plan_study(Catalogue(), submitted(dag, site="example", **search)).searches
    with pytest.raises(InputError, match="leave `tenants` out"):
        plan_study(Catalogue(), submitted(dag, site="example", tenants=2, **search))


def test_services_and_datasets_pass_the_form_as_typed_and_as_stored(dags, own_templates):
    own_templates("services/mix.yaml", "- {model: smollm2-135m, rate: 1}")
    dag, typed = dags["bench_cpu_shared"], {"site": "example", "dataset": '{"input_stddev": 3}'}

    def planned(**given):
        return plan_run(Catalogue(), "cpu_shared", submitted(dag, **given))

    made = planned(services="mix", prefix_caching="false", **typed)
    listed = '[{"model": "smollm2-135m", "rate": 1}]'
    assert planned(services=listed, prefix_caching=False, **typed) == made
    dumped = [each.model_dump(mode="json") for each in made.params.services]
    for conf in (made.settings, made.settings | {"services": dumped}):
        assert planned(**conf).settings == made.settings
    assert submitted(dag, model="org/any-model")["model"] == "org/any-model"
