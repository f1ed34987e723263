"""The placement simulator against the results that FGD's authors published for Alibaba's trace."""

import csv
from pathlib import Path

import pytest

from cotenant.common.tables.table import InputFile
from cotenant.planning.placement.model import ClusterState, typical_pods
from cotenant.planning.placement.options import POLICIES, PlaceOptions
from cotenant.planning.placement.summary import summarise
from cotenant.planning.placement.sweep import PlaceSweep, read_nodes, read_pods
from cotenant.planning.sweep import run_cases
from tests.support.placement_oracle import fragmentation_by_cause

FOLDER = Path(__file__).resolve().parents[5] / "shared" / "data" / "openb"
pytestmark = pytest.mark.skipif(
    not FOLDER.is_dir(), reason="Alibaba's trace is not in ../shared/data/openb"
)


def trace_files(name):
    paths = (FOLDER / "openb_node_list_gpu_node.csv", FOLDER / f"openb_pod_list_{name}.csv")
    return map(InputFile.read, paths)


@pytest.mark.parametrize(
    ("name", "kept", "classes", "covered", "fragmentation_pct"),
    [
        ("default", 35, 91, 7766, 13.9445),
        ("gpuspec33", 127, 330, 7748, 35.4870),
        ("gpushare100", 21, 49, 7784, 13.6422),
        ("multigpu50", 43, 91, 8610, 14.7308),
    ],
)
def test_the_typical_pods_and_the_empty_cluster(name, kept, classes, covered, fragmentation_pct):
    node_file, pod_file = trace_files(name)
    nodes, pods = read_nodes(node_file), read_pods(pod_file).pods
    typical = typical_pods(pods)
    assert (len(typical.counts), typical.counts.sum()) == (kept, covered)
    assert len(typical_pods(pods, 100).counts) == classes
    lost = fragmentation_by_cause(nodes, ClusterState.empty(nodes), typical).sum()
    assert 100 * lost / nodes.capacity_milli == pytest.approx(fragmentation_pct, abs=5e-5)


@pytest.mark.parametrize("name", ["default", "gpuspec33", "gpushare100", "multigpu50"])
def test_ten_repeats_match_the_published_curves(name):
    node_file, pod_file = trace_files(name)
    sweep = PlaceSweep(PlaceOptions(policy=POLICIES[:6]), node_file, [pod_file], {})
    summaries = summarise(run_cases(sweep, range(len(sweep.cases))))
    curves = {summary.settings["policy"]: summary.curve for summary in summaries}
    with (FOLDER / "expected_allocation.csv").open() as file:
        published = [row for row in csv.DictReader(file) if row["pod_list"].endswith(f"{name}.csv")]
    assert len(published) == 6 * 13
    for row in published:
        [policy] = PlaceOptions(policy=[row["policy"]]).policy
        ours = curves[policy][int(row["arrived_pct"])]
        tolerance = max(0.5, 2 * float(row["alloc_sd"]))
        assert ours["allocation_pct"] == pytest.approx(float(row["alloc_mean"]), abs=tolerance), row
        assert ours["fragmentation_pct"] == pytest.approx(float(row["frag_mean"]), abs=tolerance), (
            row
        )


@pytest.mark.parametrize("name", ["gpuspec33", "gpushare100", "multigpu50"])
def test_leastwaste_beats_fgd_on_lists_that_it_was_not_tuned_on(name):
    node_file, pod_file = trace_files(name)
    options = PlaceOptions(policy=["fgd", "leastwaste"], repeats=4, seed=1000)
    sweep = PlaceSweep(options, node_file, [pod_file], {})
    fgd, ours = summarise(run_cases(sweep, range(len(sweep.cases))))
    for figure in ("allocation_at_100", "allocation_at_130"):
        assert ours.means[figure] > fgd.means[figure]
