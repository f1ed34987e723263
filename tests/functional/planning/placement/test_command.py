"""The command `plan place`: its output, its notes and its refusals."""

import csv
import io
import json

import pytest

from cotenant.cli.plan import place as command
from cotenant.common.paths import bundled_dir
from cotenant.planning.placement.options import POLICIES
from tests.support.placement_inputs import SLICED

NODES = "sn,cpu_milli,memory_mib,gpu,model\na,32000,1000,4,T4\nb,64000,2000,8,A10\n"
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
PODS = HEADER + "p,1000,10,1,400,\nq,2000,10,1,1000,T4|A10\nr,500,10,0,0,\n"


@pytest.fixture
def place(cotenant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, nodes=NODES, pods=PODS):
        (tmp_path / "nodes.csv").write_text(nodes)
        (tmp_path / "pods.csv").write_text(pods)
        return cotenant("plan", "place", "--nodes", "nodes.csv", "--pods", "pods.csv", *words)

    return run


def test_one_combination_is_printed_as_one_json_object(place):
    code, out, err = place("--policy", "GpuPacking", "--format", "json")
    found = json.loads(out)
    assert (code, err) == (0, "")
    assert (found["origin"], found["policy"], found["repeats"]) == ("simulated", "packing", 10)
    assert 80 < found["allocation_at_100"] <= found["allocation_at_130"] < 100
    assert found["allocation_at_100_sd"] > 0
    assert found["curve"][130]["allocation_pct"] == found["allocation_at_130"]


def test_several_combinations_are_a_json_list_that_does_not_depend_on_the_workers(place, tmp_path):
    (tmp_path / "whole.csv").write_text(HEADER + "p,1000,10,1,1000,\n")
    words = ("--pods", "whole.csv", "--policy", "FGD,Best-Fit", "--format", "json")
    found = json.loads(place(*words)[1])
    assert [(each["pods"], each["policy"]) for each in found] == [
        (pods, policy) for pods in ("pods.csv", "whole.csv") for policy in ("fgd", "bestfit")
    ]
    assert found[-1]["allocation_at_130"] == pytest.approx(100)
    assert json.loads(place(*words, "--workers", "1")[1]) == found


def test_the_examples_run_under_every_policy(cotenant, tmp_path):
    examples, curves = bundled_dir() / "include" / "examples", tmp_path / "curves.csv"
    files = ("--nodes", examples / "nodes.csv", "--pods", examples / "pods.csv")
    code, out, err = cotenant("plan", "place", *files, "--curves", curves)
    assert (code, err) == (0, "")
    assert "Simulated allocation" in out
    rows = list(csv.DictReader(io.StringIO(curves.read_text())))
    assert [(row["policy"], int(row["arrived_pct"])) for row in rows] == [
        (policy, pct) for policy in POLICIES for pct in range(131)
    ]


def test_a_mode_is_compared_with_the_ideal_and_labelled_with_its_device_kind(place, monkeypatch):
    on_cpu = SLICED.model_copy(update={"device_kind": "cpu"})
    monkeypatch.setattr(command, "measured_behaviours", lambda *_: {"sliced": on_cpu})
    words = ("--policy", "fgd", "--mode", "ideal", "sliced")
    ideal, sliced = csv.DictReader(io.StringIO(place(*words, "--format", "csv")[1]))
    assert (ideal["measured_on"], sliced["measured_on"]) == ("", "cpu")
    assert float(ideal["sharing_loss_at_100"]) == 0 < float(sliced["sharing_loss_at_100"])
    assert "cpu" in place(*words)[1].splitlines()[-1]


def test_a_spreadsheet_export_gives_the_same_result(place):
    saved = (
        "Our pods\n\nGPU Milli;Num GPU;Team;GPU Spec;Memory (MiB);CPU Milli\n"
        "400;1;x;;10;1000\n1000;1;y;T4|A10;10;2000\n;0;z;;10;500\n"
    )
    assert place(pods=saved) == place()


@pytest.mark.parametrize(
    ("pod", "column"),
    [
        ("1,1,1,1000,H100", "gpu_spec"),
        ("1,1,8,1000,T4", "num_gpu"),
        ("40000,1,1,1000,T4", "cpu_milli"),
        ("40000,3000,0,0,", "memory_mib"),
    ],
)
def test_a_pod_that_fits_no_node_is_pointed_out(place, pod, column):
    code, _, err = place("--repeats", "1", pods=f"{PODS}s,{pod}\n")
    assert code == 0
    assert f"pods.csv, line 5, column {column}: no node" in err
    assert "1 of 4 pods" in err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pods": PODS + "s,lots,1,1,1000,\n"}, "pods.csv, line 5, column cpu_milli"),
        ({"pods": PODS + "s,1,1,1,1500,\n"}, "line 5, column gpu_milli"),
        ({"pods": PODS + "s,1,1,1,0.5,\n"}, "line 5, column gpu_milli"),
        ({"pods": PODS + "s,1,1,1,,\n"}, "line 5, column gpu_milli"),
        ({"pods": PODS + "s,1,1,0,500,\n"}, "line 5, column num_gpu"),
        ({"pods": HEADER + "s,1,1,0,0,\n"}, "no pod asks for a GPU"),
        ({"pods": HEADER + "s,1,1,1,1000,H100\n"}, "fits any node"),
        ({"pods": HEADER + "s,1,1,1,1,\n" + "t,1,1,0,0,\n" * 200}, "would have to arrive"),
        ({"pods": NODES}, "no column"),
        ({"nodes": NODES + "c,1,-1,1,T4\n"}, "nodes.csv, line 4, column memory_mib"),
        ({"nodes": NODES + "c,1,1,65,T4\n"}, "line 4, column gpu: '65'"),
        ({"nodes": NODES + "a,1,1,1,T4\n"}, "'a' is listed twice"),
        ({"nodes": "cpu_milli,memory_mib,gpu\n1,1,0\n"}, "no node has a GPU"),
    ],
)
def test_bad_files_are_refused(place, files, message):
    code, out, err = place(**files)
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--policy fdg", "the nearest is 'fgd'"),
        ("--policy packing GpuPacking", "listed twice"),
        ("--repeats 0", "repeats"),
        ("--repeats 1000", "7,000 runs"),
        ("--pods pods.csv", "given twice"),
        ("--pods absent.csv", "absent.csv"),
        ("--curves ./pods.csv", "would be overwritten"),
        ("--curves absent/curves.csv", "does not exist"),
    ],
)
def test_bad_options_are_refused(place, tmp_path, words, message):
    code, out, err = place(*words.split())
    assert (code, out) == (2, "")
    assert message in err
    assert (tmp_path / "pods.csv").read_text() == PODS


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("sweep.MAX_RUN_EFFORT", "3 different requests"),
        ("sweep.MAX_SWEEP_EFFORT", "the limit on work"),
    ],
)
def test_too_much_work_is_refused(place, monkeypatch, limit, message):
    monkeypatch.setattr(f"cotenant.planning.placement.{limit}", 10)
    code, _, err = place()
    assert code == 2
    assert message in err


def test_gpu_pods_too_rare_to_be_typical_are_placed_all_the_same(place):
    pods = HEADER + "s,1,1,1,1000,\n" + "t,1,1,0,0,\n" * 40
    found = json.loads(place("--repeats", "2", "--format", "json", pods=pods)[1])
    assert [each["allocation_at_130"] for each in found] == [pytest.approx(100)] * len(POLICIES)
