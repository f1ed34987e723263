"""A study's, a run's and a job's inputs stay as they were at the start."""

import shutil
import time
from datetime import UTC, datetime
from types import SimpleNamespace
from uuid import uuid4

import pytest
import yaml
from sqlalchemy import text

from cotenant.benchmark.deploy.manifests import tenant_objects
from cotenant.benchmark.plan.build import plan_run
from cotenant.common.paths import bundled_dir
from cotenant.config.catalogue import Catalogue
from cotenant.config.identity import bench_dag_id, study_run_id
from cotenant.config.secrets import redacted
from cotenant.jobs.frozen_files import frozen_files_of, frozen_programs, frozen_trace
from cotenant.kube import agents
from cotenant.orchestration import freezing, services
from cotenant.orchestration.modes import modes_in_use
from cotenant.power.plan import PowerPlan, plan_power
from cotenant.study.plan.build import plan_study
from cotenant.study.store.studies import StoredSearch, open_study
from tests.support.builders import ATTEMPT

TRACE = "".join(
    f'{{"timestamp": {n * 1000}, "input_length": 9, "output_length": 9}}\n' for n in range(6)
)
GIVEN = {"site": "lab", "model": "mine", "suite": "ours", "engine": "seeded"}
SECRETS = {"HF_TOKEN": "first-token", "MAX_TOKEN_COUNT": "4096"}


class Variables(dict):
    """Airflow's `Variable` class, in memory."""

    def set(self, key, value, description):
        self[key] = value

    def get(self, key, default):
        return super().get(key, default)

    def delete(self, key):
        del self[key]


@pytest.fixture
def variables(monkeypatch, engine):
    monkeypatch.setattr(services, "Variable", variables := Variables())
    monkeypatch.setattr(services, "connect_warehouse", lambda: engine)
    monkeypatch.setattr(services, "catalogue", Catalogue)
    monkeypatch.setattr(services, "require_one_context", lambda _: None)
    monkeypatch.setattr(services, "mask_secret", lambda _: None)
    return variables


@pytest.fixture
def write_template(tmp_path, monkeypatch, variables):
    """Set up a folder of the user's templates, and return a function that adds one to it."""

    def copy(source, name, **changes):
        shipped = yaml.safe_load((bundled_dir() / f"include/templates/{source}.yaml").read_text())
        path = tmp_path / "own" / source.partition("/")[0] / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(shipped | changes))

    monkeypatch.setenv("COTENANT_TEMPLATES", str(tmp_path / "own"))
    copy("sites/example", "lab", env={"MIRROR": "first-mirror"})
    copy("workloads/smollm2-135m", "mine", env=SECRETS)
    copy("engines/llamacpp", "seeded", env={"SEED": "{{ params.seed }}"})
    copy("suites/quick", "ours")
    copy("modes/cpu_shared", "own_mode")
    (tmp_path / "own/traces").mkdir()
    (tmp_path / "own/traces/day.jsonl").write_text(TRACE)
    return copy


def context_of(dag_id, run_id=None):
    now = datetime.now(UTC)
    return {"dag_run": SimpleNamespace(dag_id=dag_id, run_id=run_id or str(uuid4()), run_after=now)}


def start_study(engine, /, **given):
    context = context_of("compare_modes")
    study = freezing.frozen_study(context, lambda found: plan_study(found, GIVEN | given))
    study_id = services.dag_run_uuid(context)
    slots = [
        slot.model_dump(include={"position", "round", "arm"})
        | {"dag_id": bench_dag_id(slot.mode)}
        | {"dag_run_id": study_run_id(study_id, slot.mode, slot.arm, slot.round)}
        for slot in study.slots
        if slot.arm not in study.searches
    ]
    open_study(engine, study_id, "manual", study.settings, slots, searches=study.searches)
    return context, study, [context_of(slot["dag_id"], slot["dag_run_id"]) for slot in slots]


def fail_if_planned(_):
    raise AssertionError("it was planned again")


def files_of(engine, context):
    run = context["dag_run"]
    return frozen_files_of(engine, services.dag_run_uuid(context), run.dag_id, run.run_id)


def variables_of_pod(monkeypatch, context, plan):
    """Return the environment of the plan's first tenant, as it would be sent to the cluster."""
    monkeypatch.setattr(services, "get_current_context", lambda: context)
    private = services.connect_cluster(plan.site, plan=plan).private
    pod = private.resolve_placeholders(tenant_objects(plan, ATTEMPT, plan.tenants[0])[0])
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def test_every_run_of_a_study_gets_its_first_plan_after_all_files_are_deleted(
    write_template, engine, tmp_path, monkeypatch
):
    given = {"modes": ["own_mode", "cpu_quota"], "rounds": 2, "trace": "day"}
    context, study, runs = start_study(engine, **given)
    expected = [redacted(plan_run(Catalogue(), slot.mode, slot.conf)) for slot in study.slots]
    assert len({plan.tenants[0].env["SEED"] for plan in expected}) == 2
    shutil.rmtree(tmp_path / "own")

    assert freezing.frozen_study(context, fail_if_planned) == study
    assert freezing.frozen_site(context, "lab") == expected[0].site
    assert [freezing.frozen_run(run, fail_if_planned) for run in runs] == expected
    assert frozen_trace(files_of(engine, runs[-1]), "traces/day.jsonl") == TRACE.encode()
    sent = variables_of_pod(monkeypatch, runs[-1], expected[-1])
    assert sent.items() >= (SECRETS | {"MIRROR": "first-mirror"}).items()


def test_a_search_takes_its_runs_from_the_study_too(write_template, engine):
    search = {"modes": "own_mode", "max_tenants": 3, "slo_ttft_ms": 100, "concurrency": 1}
    context, study, _ = start_study(engine, **search)
    write_template("workloads/smollm2-135m", "mine", args=["--mlock"])
    stored = StoredSearch.load(engine, services.dag_run_uuid(context), "own_mode", 1)
    stored.choose(2)
    plan = freezing.frozen_run(context_of("bench_own_mode", stored.dag_run_id(2)), fail_if_planned)
    assert plan == study.plans[stored.plan.arms[2]]
    assert (plan.params.tenants, "--mlock" in plan.tenants[0].command) == (2, False)


def test_only_a_renewed_credential_reaches_a_run_and_none_is_stored(
    write_template, engine, variables, monkeypatch
):
    context = context_of("bench_own_mode")
    plan = freezing.frozen_run(context, lambda found: plan_run(found, "own_mode", GIVEN))
    write_template(
        "workloads/smollm2-135m", "mine", env={"HF_TOKEN": "renewed", "MAX_TOKEN_COUNT": "8"}
    )
    write_template("sites/example", "lab", env={"MIRROR": "another"})
    assert freezing.frozen_run(context, fail_if_planned) == plan
    sent = variables_of_pod(monkeypatch, context, plan)
    assert sent.items() >= (SECRETS | {"HF_TOKEN": "renewed", "MIRROR": "first-mirror"}).items()

    with engine.connect() as connection:
        stored = b"".join(connection.scalars(text("SELECT content FROM store.frozen_contents")))
    assert (b"env/HF_TOKEN" in stored, b"first-token" in stored) == (True, False)
    assert b"first-mirror" not in stored
    assert len(variables) == 1
    freezing.release_frozen(context)
    assert variables == {}


def test_the_variable_of_work_that_never_succeeded_expires(
    write_template, engine, variables, monkeypatch
):
    def start_run():
        context = context_of("bench_own_mode")
        freezing.frozen_run(context, lambda found: plan_run(found, "own_mode", GIVEN))
        return f"cotenant_secrets_{services.dag_run_uuid(context)}"

    monkeypatch.setattr(services, "mask_secret", (masked := []).append)
    # Other tests have left rows in this warehouse, and Airflow deletes a missing Variable silently.
    monkeypatch.setattr(variables, "delete", lambda key: variables.pop(key, None))
    start_run()
    running, _, _ = start_study(engine, modes=["own_mode"])
    assert (len(variables), masked) == (2, list(variables.values()))
    later = time.time() + 15 * 24 * 3600
    monkeypatch.setattr(freezing, "time", SimpleNamespace(time=lambda: later))
    expected_variables = {start_run(), f"cotenant_secrets_{services.dag_run_uuid(running)}"}
    assert variables.keys() == expected_variables


def test_a_power_run_keeps_its_plan_and_its_programs_through_an_upgrade(
    write_template, engine, tmp_path, monkeypatch
):
    context, given = context_of("power_model"), {"site": "lab", "model": "mine"}
    plan = freezing.frozen_job(context, PowerPlan, lambda found: plan_power(found, given))
    before = agents.pod_programs()
    (upgraded := tmp_path / "include/collectors").mkdir(parents=True)
    (upgraded / "collector.py").write_text("newer")
    monkeypatch.setattr(agents, "bundled_dir", lambda: tmp_path)
    assert freezing.frozen_job(context, PowerPlan, fail_if_planned) == plan
    assert frozen_programs(files_of(engine, context)) == before


@pytest.mark.parametrize("change", ["deleted", "broken", "folder deleted", "edited"])
def test_a_mode_keeps_its_dag_and_its_tasks_until_the_study_has_succeeded(
    write_template, engine, tmp_path, change
):
    from cotenant.orchestration.dags.benchmark import build_bench_dags
    from cotenant.orchestration.dags.study import build_compare_dag

    write_template("modes/mps", "daemon")
    given = {"site": "example-gpu", "model": "qwen3-4b", "engine": "vllm", "modes": "daemon"}
    context, study, _ = start_study(engine, **given)
    path = tmp_path / "own/modes/daemon.yaml"
    {
        "deleted": path.unlink,
        "broken": lambda: path.write_text("grant: ["),
        "folder deleted": lambda: shutil.rmtree(tmp_path / "own"),
        "edited": lambda: write_template("modes/exclusive", "daemon"),
    }[change]()
    [dag] = [each for each in build_bench_dags() if each.dag_id == "bench_daemon"]
    assert "start_mps" in dag.task_ids
    dag.params.update(study.slots[0].conf)
    dag.params.validate()
    assert build_compare_dag().task_ids
    freezing.release_frozen(context)
    assert "daemon" not in modes_in_use()


def test_a_study_freezes_its_prompts_and_keeps_them_out_of_its_plans(
    write_template, engine, tmp_path
):
    (tmp_path / "own/datasets").mkdir()
    (tmp_path / "own/datasets/chats.jsonl").write_text(text := '{"text": "zebra-7731"}')
    services = [{"model": "mine", "dataset": "chats"}]
    given = {"site": "lab", "modes": "cpu_quota", "services": services}
    context = context_of("compare_modes")
    study = freezing.frozen_study(context, lambda found: plan_study(found, given))
    assert files_of(engine, context).read("datasets/chats.jsonl") == text.encode()
    assert "zebra" not in study.model_dump_json()
