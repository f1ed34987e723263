"""Other people's job tables, power logs and clusters, from the cases in ../shared/cases."""

from pathlib import Path

import pytest

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.planning.placement.sweep import read_inputs
from cotenant.planning.queueing.job_files import read_jobs
from cotenant.planning.stranded.analysis import stranded
from cotenant.power.logs.reading import POWER_NAMES, PowerTable
from tests.support.bursts import sweep_of
from tests.support.kube_objects import held

CASES = Path(__file__).resolve().parents[3] / "shared" / "cases"
pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason="the cases are not in ../shared/cases")


def case(name):
    return InputFile.read(CASES / name)


def test_a_cancelled_job_is_charged():
    file = case("burst-drops-failed-jobs/acme.csv")
    sweep = sweep_of(file, warmup_jobs=0, cluster_size=1, waiting_policy="zero")
    assert sweep.run(0).figures["total_cloud_cost"] == pytest.approx(664.15, abs=0.01)


def test_sacct_is_read_and_numeric_times_get_their_renaming():
    jobs = read_jobs(case("burst-sacct-and-seconds/sacct.txt")).jobs
    assert (len(jobs), (jobs.gpus * jobs.runtime).sum()) == (3, 203)
    with pytest.raises(InputError, match="submit_time_s and duration to duration_s"):
        read_jobs(case("burst-sacct-and-seconds/seconds.csv"))


def test_only_the_log_of_one_gpu_is_fitted():
    folder = CASES / "power-several-gpus"
    assert PowerTable.read(folder / "one-gpu.csv").samples(POWER_NAMES, None).power_w.min() > 55
    with pytest.raises(InputError, match=r"2 rows .* same timestamp"):
        PowerTable.read(folder / "no-index.csv").samples(POWER_NAMES, None)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("stranded-eks-time-slicing/cluster.json", (1, 0.25, 0.75, 0)),
        ("stranded-mig-counted-twice/dra.json", (1, 0.143, 0.857, 0)),
    ],
)
def test_one_card_is_one_gpu(name, expected):
    assert held(stranded([case(name)])) == expected


def test_two_models_on_one_node_are_listed_and_placed():
    file = case("stranded-two-models-one-node/cluster.json")
    found = {row["model"][-4:]: row["allocated_gpus"] for row in stranded([file]).models}
    assert found == {"4090": 0, "3080": 0.5}
    assert read_inputs(file, [file])[1][0].pods.gpu_milli.tolist() == [500]
