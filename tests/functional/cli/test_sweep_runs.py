"""Tests of `run` for the sweep DAGs, as far as it goes without Airflow."""

import json
import os
import shutil

import pytest

from cotenant.common.tables.table import InputFile
from cotenant.planning.params import examples_folder, find_input, input_folders
from cotenant.planning.stranded.analysis import stranded
from cotenant.stack.preview import preview


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.setenv("COTENANT_HOME", str(tmp_path / "home"))
    shutil.copytree(examples_folder(), tmp_path / "my data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_dry_run_counts_the_grid_and_leaves_nothing(here, cotenant):
    files = ["--set", "nodes=my data/nodes.csv", "--set", "pods=my data/pods.csv"]
    grid = ["--set", "policy=[fgd, bestfit]", "--set", "repeats=3", "--set", "batches=100"]
    _, printed, _ = cotenant("run", "placement-sweep", *files, *grid, "--dry-run", "--format=json")
    assert json.loads(printed) == [{"dag_id": "placement_sweep", "cases": 6, "batches": 6}]
    assert not (here / "home/inputs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["placement_swep"], "the nearest is 'placement_sweep'"),
        (["burst_sweep", "--set", "jobs=absent.csv"], "jobs: there is no file 'absent.csv'"),
        (["burst_sweep", "--set", "jobs=my data"], "Is a directory"),
        (["burst_sweep", "--set", "jobs=my data/nodes.csv"], "my data/nodes.csv"),
        (["burst_sweep", "--set", "loop=1", "--set", "backfill=1"], "nothing to simulate"),
    ],
)
def test_bad_input_is_refused_before_airflow_is_asked(here, cotenant, arguments, message):
    code, _, messages = cotenant("run", *arguments)
    assert (code, message in messages) == (2, True), messages


def test_a_users_files_are_copied_to_where_the_dag_may_read_them(here):
    stale = here / "home/inputs/copies/old"
    stale.mkdir(parents=True)
    os.utime(stale, (0, 0))
    given = {"nodes": "my data/nodes.csv", "pods": ["my data/pods.csv"]}
    conf = preview("placement_sweep", given).prepare()
    for name, original in ((conf["nodes"], "nodes.csv"), (conf["pods"][0], "pods.csv")):
        copy = find_input("nodes", name, input_folders())
        assert (copy.name, copy.read_bytes()) == (
            original,
            (here / "my data" / original).read_bytes(),
        )
    assert not stale.exists()


def test_the_copy_of_a_cluster_holds_no_secret_of_its_pods(here):
    cluster = json.loads((examples_folder() / "cluster.json").read_text())
    for pod in (each for each in cluster["items"] if each["kind"] == "Pod"):
        pod["spec"]["containers"][0]["env"] = [{"name": "TOKEN", "value": "hunter2"}]
    (here / "c.json").write_text(json.dumps(cluster))
    [name] = preview("placement_sweep", {"cluster": "c.json"}).prepare()["cluster"]
    copy = InputFile.read(find_input("cluster", name, input_folders()))
    assert stranded([copy]).summary["gpu_pods"] > 0
    assert b"hunter2" not in copy.content
