"""A table of profiles gives the replicas that meet each SLO, or an error that names the cause."""

import csv
from pathlib import Path

import pytest

from cotenant.common.errors import InputError
from cotenant.common.tables.table import InputFile
from cotenant.planning.sizing.demand import Demand, read_demands
from cotenant.planning.sizing.packing.packer import pack
from cotenant.planning.sizing.profiles.table import MAX_ROWS, read_profiles
from tests.unit.planning.sizing.test_packing import check

DATA = Path(__file__).parents[5] / "shared" / "data" / "packing"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="needs the shared data")
HEADER = "model,card,mig_slices,mig_profile,share,mode,batch,processes,requests_per_s,latency_ms\n"
TABLE = """\
bert,a30,1,,,,1,1,50,20
bert,a30,1,,,,8,2,90,178
bert,a30,1,,,,64,2,0,0
bert,a30,2,,,,8,2,170,94
bert,a30,4,,,,8,2,300,53
bert,L4,,,,,8,1,200,40
bert,l4,,,50%,mps,8,1,110,73
bert,l4,,,0.33,mps_plugin,8,1,70,99
vgg,a100-80gb,7,,,,8,1,700,11
"""


def read(rows=TABLE, **stated):
    demand = Demand(**{"model": "bert", "rate": 100, "slo_latency_ms": 100} | stated)
    return read_profiles(InputFile("p.csv", (HEADER + rows).encode()), [demand])


def test_each_part_of_each_card_gives_its_best_row_within_the_slo():
    cards, replicas, _ = read()
    assert [(each.device, each.mode, each.shares) for each in cards] == [
        ("a30", "mig", "mig_profiles"),
        ("l4", "exclusive", "whole"),
        ("l4", "mps", "any"),
        ("l4", "mps_plugin", "equal_parts"),
        ("a100-80gb", "mig", "mig_profiles"),
    ]
    assert [(each.share, each.batch, each.processes, each.safe_load) for each in replicas] == [
        (0.25, 1, 1, 50),
        (0.5, 8, 2, 170),
        (1, 8, 2, 300),
        (1, 8, 1, 200),
        (0.5, 8, 1, 110),
        (1 / 3, 8, 1, 70),
    ]
    assert read(slo_latency_ms=178)[1][0].safe_load == 90
    assert [each.safe_load for each in read(share=0.5)[1]] == [170, 110]


@pytest.mark.parametrize(("named", "profile"), [("", "1g.10gb"), ("1G.20GB", "1g.20gb")])
def test_of_two_profiles_with_the_same_slices_the_smaller_is_meant(named, profile):
    _, replicas, _ = read(f"bert,a100-80gb,1,{named},,,1,1,50,20\n")
    assert [each.mig_profile.name for each in replicas if each.is_measured] == [profile]


def test_a_lacking_size_is_predicted_only_for_settings_that_ran_on_a_smaller_one():
    rows = "bert,a30,1,,,,8,1,100,80\nbert,a30,4,,,,8,1,380,21\nbert,a30,4,,,,32,1,500,64\n"
    _, replicas, caveats = read(rows)
    [predicted] = [each for each in replicas if not each.is_measured]
    assert (predicted.mig_profile.name, predicted.batch) == ("2g.12gb", 8)
    assert 100 < predicted.safe_load <= 200 / (1 + predicted.error_pct / 100) < 200
    assert len(caveats) == len(read(rows + "bert,a30,2,,,,8,1,190,42\n")[2]) + 1


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"slo_latency_ms": 19}, "search.*slo_latency_ms 19.* 20 ms.*1g.6gb"),
        ({"model": "brt"}, "search.*'brt'.*nearest is 'bert'"),
        ({"slo_ttft_ms": 50}, "search.*slo_ttft_ms"),
        ({"rate": None, "concurrency": 4}, "search.*concurrency"),
        ({"burstiness": 0.5}, "search.*burstiness"),
        ({"share": 0.1}, "search.*share of 0.1"),
    ],
)
def test_a_demand_that_cannot_be_met_names_its_service_and_limit(stated, named):
    with pytest.raises(InputError, match=named):
        read(name="search", **stated)


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ("bert,l40,,,,,1,1,5,5", "nearest is 'l40s'"),
        ("bert,,,,,,1,1,5,5", "column card"),
        ("bert,a30,3,,,,1,1,5,5", "mig_slices is 3.*1, 2, 4"),
        ("bert,a30,2,1g.6gb,,,1,1,5,5", "mig_slices is 2.*1g.6gb"),
        ("bert,l4,1,,,,1,1,5,5", "MIG.*l4"),
        ("bert,a30,1,,,mps,1,1,5,5", "mode mig"),
        ("bert,l4,,,0.5,,1,1,5,5", "column `mode`"),
        ("bert,l4,,,,mps,1,1,5,5", "needs a share"),
        ("bert,l4,,,0.4,mps_plugin,1,1,5,5", "equal parts"),
        ("bert,l4,,,0.5,hamy,1,1,5,5", "nearest is 'hami'"),
        ("bert,l4,,,,,1,1,5,0", "column latency_ms"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(row, named):
    with pytest.raises(InputError, match=f"line 11.*{named}"):
        read(f"{TABLE}{row}\n")


def test_a_table_past_the_limit_is_refused():
    with pytest.raises(InputError, match=f"{MAX_ROWS}|{MAX_ROWS:,}"):
        read("bert,l4,,,,,1,1,5,5\n" * (MAX_ROWS + 1))


@needs_data
@pytest.mark.parametrize(("scenario", "gpus"), list(enumerate([2, 3, 5, 7, 12, 15], 1)))
def test_the_published_scenarios_reach_their_optimum(scenario, gpus):
    demands, _ = read_demands(InputFile.read(DATA / f"demand_{scenario}.csv"), {})
    cards, replicas, _ = read_profiles(InputFile.read(DATA / "profiles.csv"), demands)
    packing = pack(demands, cards, replicas, splits_evenly=False)
    check(packing, demands, cards, False)
    assert (packing.cards, packing.gap_pct) == (gpus, 0)
    _, *rows = csv.reader((DATA / "profiles.csv").read_text().splitlines())
    measured = {(row[0], *map(int, row[2:5])): list(map(float, row[5:])) for row in rows}
    for each in replicas:
        demand = demands[each.service]
        rate, latency = measured[demand.model, each.mig_profile.slices, each.batch, each.processes]
        assert (each.safe_load, latency <= demand.slo_latency_ms) == (rate, True)
