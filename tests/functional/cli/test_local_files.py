"""Paths in a command's params, which become what Airflow's tasks can use."""

import pytest

from cotenant.cli.options import read_run_params
from cotenant.common.errors import InputError
from cotenant.common.paths import home_dir
from tests.support.builders import plan


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder `work` beside the current one, with a model, prompts and services."""
    for name in ("here/smollm2-135m", "work/tuned"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "work/My chats.JSONL").write_text('{"text": "Hi"}')
    (tmp_path / "work/mix.csv").write_text("model,dataset\ntuned,My chats.JSONL\norg/name,\n")
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("COTENANT_HOME", str(tmp_path / "home"))
    return tmp_path / "work"


def test_a_path_is_relative_to_the_file_that_holds_it(project):
    typed = read_run_params(None, ["services=../work/mix.csv"])
    first, second = typed["services"]
    assert (first["model"], second["model"]) == (str(project / "tuned"), "org/name")
    conf = project / "conf.yaml"
    for text in ("mix.csv", "[{model: ./tuned, dataset: {file: My chats.JSONL}}, org/name]"):
        conf.write_text(f"services: {text}\narms: [{{model: tuned}}]\ngrid: {{model: [tuned]}}")
        given = read_run_params(conf, None)
        assert given["services"] == typed["services"]
        assert given["arms"][0]["model"] == given["grid"]["model"][0] == first["model"]


def test_a_file_of_prompts_is_copied_privately_and_found_by_the_plan(project):
    given = read_run_params(None, ["dataset=../work/My chats.JSONL", "model=smollm2-135m"])
    [copy] = (home_dir() / "templates/datasets/copies").iterdir()
    assert (copy.stat().st_mode & 0o777, given["model"]) == (0o600, "smollm2-135m")
    assert plan(**given).params.dataset.file == copy.name


def test_a_missing_file_is_named_and_a_set_param_replaces_the_confs(project):
    (conf := project / "conf.yaml").write_text("dataset: gone/chats.jsonl")
    with pytest.raises(InputError, match=r"work/gone/chats\.jsonl: there is no such file"):
        read_run_params(conf, None)
    assert read_run_params(conf, ["Dataset=named"]) == {"Dataset": "named"}
