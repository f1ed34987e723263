"""A bundle repeats its runs with the commit of each hub model that they loaded."""

import json

import pytest

from cotenant.config.catalogue import Catalogue
from cotenant.study.plan.build import plan_study
from tests.support.model_hub import COMMIT, OTHER_COMMIT, model_files, serving_hub
from tests.support.recorded_mix import record_phase
from tests.support.recorded_study import record_study

SERVICES = [{"name": "chat", "model": "Org/Chat", "output_tokens": 4}, "tiny-training"]
EMBEDDER = {"name": "search", "model": "Org/Chat", "kind": "embedding", "rate": 2, "count": 2}


@pytest.mark.parametrize(
    "params",
    [
        {"services": [*SERVICES, EMBEDDER], "load_factors": [1, 2]},
        {"grid": {"model": ["org/chat"]}, "output_tokens": 4},
    ],
)
def test_a_rerun_has_the_same_arms_and_commit_after_the_branch_has_moved(
    cotenant, engine, own_templates, monkeypatch, tmp_path, params
):
    site = Catalogue().site_if_known("example").model_dump(mode="json", exclude={"name"})
    site["kubernetes_conn_id"] = "cotenant_embedded"
    own_templates("sites/lab.yaml", json.dumps(site))
    conf, bundle = {"site": "lab", "modes": ["cpu_shared"], **params}, tmp_path / "bundle"
    with serving_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.add("Org/Chat", model_files())
        first = plan_study(Catalogue(), conf).plans.values()
        study_id = record_study(engine, Catalogue(), conf, record_phase=record_phase)
        assert (
            cotenant("export", study_id, "--out", bundle)[0] == cotenant("verify", bundle)[0] == 0
        )
        hub.add("Org/Chat", model_files(), refs={"main": OTHER_COMMIT})
        settings = json.loads((bundle / "settings.json").read_text())
        again = plan_study(Catalogue(), settings).plans.values()
    assert [each.workload.revision for each in again] == [each.workload.revision for each in first]
    assert [*again][-1].workload.revision == COMMIT
