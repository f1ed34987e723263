"""A study's prompts are frozen with it, and are in no log, view or bundle unless asked for."""

import json
from types import SimpleNamespace

import yaml

from cotenant.benchmark.run import RunAttempt
from cotenant.config.catalogue import Catalogue, bundled_folder
from cotenant.config.prompt_files import dataset_files
from cotenant.jobs.frozen_files import FrozenFiles
from cotenant.study.plan.build import plan_study
from tests.support.builders import ATTEMPT, plan
from tests.support.bundles import reseal, rows_in_views, text_of
from tests.support.recorded_mix import record_mix
from tests.support.recorded_study import record_study

CANARY = "zebra-7731-quartz"
PROMPTS = json.dumps({"text": f"My secret is {CANARY}."})
CONF = {"site": "example", "modes": "cpu_shared", "dataset": "chats", "output_tokens": 4}


def test_only_with_prompts_puts_them_into_a_bundle(
    cotenant, engine, rows, own_templates, tmp_path, monkeypatch
):
    path = own_templates("datasets/chats.jsonl", PROMPTS)
    study_id = record_study(engine, Catalogue(), CONF)
    plain, full = tmp_path / "plain", tmp_path / "full"
    code, _, error = cotenant("export", study_id, "--out", full, "--with-prompts")
    assert (code, "no copy of" in error) == (2, True)
    FrozenFiles(engine, study_id).write(dataset_files(Catalogue(), plan(dataset="chats").params))
    path.unlink()

    assert cotenant("export", study_id, "--out", plain)[0] == cotenant("verify", plain)[0] == 0
    assert CANARY not in text_of(plain) + repr(rows_in_views(rows, study_id))
    assert cotenant("export", study_id, "--out", full, "--with-prompts")[0] == 0
    copy = full / "templates/datasets/chats.jsonl"
    assert copy.read_text() == PROMPTS

    monkeypatch.setenv("COTENANT_TEMPLATES", str(full / "templates"))
    again = plan_study(Catalogue(), json.loads((full / "settings.json").read_text()))
    assert again.plans["cpu_shared"].params.dataset.requests == 1
    copy.write_text('"Another prompt"')
    reseal(full)
    assert cotenant("verify", full)[0] == 1


def test_an_attempt_reads_the_frozen_prompts_and_withholds_them_from_logs(engine, own_templates):
    path = own_templates("datasets/chats.jsonl", PROMPTS)
    made, frozen = plan(dataset="chats"), FrozenFiles(engine, ATTEMPT.run_id)
    frozen.write(dataset_files(Catalogue(), made.params))
    path.unlink()
    cluster = SimpleNamespace(log=lambda *_: f"started\nbad request: {PROMPTS}\n".encode())
    run = SimpleNamespace(
        cluster=cluster, plan=made, warehouse=engine, id=ATTEMPT.run_id, store=path, frozen=frozen
    )
    log = RunAttempt(run, 1).pods.log("tenant-1")
    assert log.startswith(b"started\n[")
    assert CANARY.encode() not in log


def test_a_host_that_is_named_after_a_kind_is_anonymised_and_the_kind_stays(
    cotenant, engine, own_templates, tmp_path
):
    example = yaml.safe_load((bundled_folder() / "sites/example.yaml").read_text())
    own_templates("sites/lab.yaml", yaml.safe_dump(example | {"node": "chat.lab.example"}))
    study_id = record_mix(engine, site="lab", modes="cpu_shared", rounds=1)
    code, _, error = cotenant("export", study_id, "--out", tmp_path / "bundle", "--anonymise")
    assert code == 0, error
    assert "lab.example" not in text_of(tmp_path / "bundle")
