"""The params of the sweep DAGs, and the files that they may name."""

import os

import pytest

from cotenant.common.errors import InputError
from cotenant.planning.params import SweepRequest, find_input, input_folders


def test_loosely_typed_params_are_converted_to_the_forms_types():
    given = {"Cluster-Size": "8, 16", "loop": 1, "jobs": None, "batches": "2"}
    assert SweepRequest.parse("burst_sweep", given).conf == {
        "cluster_size": [8, 16],
        "loop": [1],
        "jobs": "",
        "batches": 2,
    }
    request = SweepRequest.parse("placement_sweep", {"nodes": "my n.csv", "pods": "a b.csv, c"})
    assert request.params.files == {"nodes": ["my n.csv"], "pods": ["a b.csv", "c"]}


def test_the_example_is_used_only_when_no_input_is_named():
    def files(**given):
        return SweepRequest.parse("placement_sweep", given).params.files

    assert files() == {"nodes": ["examples/nodes.csv"], "pods": ["examples/pods.csv"]}
    assert (files(site="lab"), files(cluster="c.json")) == ({}, {"cluster": ["c.json"]})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"nodes": "n.csv"}, "nodes needs pods"),
        ({"pods": "p.csv"}, "pods needs nodes"),
        ({"site": "lab", "cluster": "c.json"}, "give only one"),
        ({"polcy": "fgd"}, "the nearest is 'policy'"),
        ({"batches": 0}, "batches"),
        ({"pods": {"a": 1}}, "pods"),
    ],
)
def test_a_bad_param_is_named(given, message):
    with pytest.raises(InputError, match=message):
        SweepRequest.parse("placement_sweep", given)


def test_a_dag_reads_only_files_within_its_input_folders(own_templates):
    inside, kubeconfig = (
        own_templates("inputs/q1/n.csv", "x"),
        own_templates("kubeconfig", "secret"),
    )
    folder = inside.parents[1]
    (folder / "link.csv").symlink_to(kubeconfig)
    os.mkfifo(folder / "pipe.csv")
    for name in ("q1/n.csv", str(inside)):
        assert find_input("nodes", name, input_folders()) == inside
    outside = (
        str(kubeconfig),
        "../kubeconfig",
        "kubeconfig",
        "link.csv",
        "examples/../../README.md",
    )
    for name in (*outside, "pipe.csv", "q1", "absent.csv", "a\0b", "x" * 900):
        with pytest.raises(InputError, match="nodes: there is no file"):
            find_input("nodes", name, input_folders())


def test_the_setting_replaces_the_usual_folders_but_not_the_examples(own_templates, tmp_path):
    own_templates("inputs/usual.csv", "x")
    (tmp_path / "named.csv").touch()
    folders = input_folders(f"{tmp_path / 'absent'}{os.pathsep}{tmp_path}")
    assert find_input("jobs", "named.csv", folders) == tmp_path / "named.csv"
    assert find_input("nodes", "examples/nodes.csv", folders).is_file()
    with pytest.raises(InputError):
        find_input("jobs", "usual.csv", folders)
