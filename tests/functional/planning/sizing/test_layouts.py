"""The layouts that `plan size` prints and deploys, from tables that need no warehouse."""

import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from cotenant.common.tables.table import InputFile
from cotenant.planning.sizing.demand import read_demands

NVIDIA = ("--table", "nvidia-rtx-pro-6000", "--rate", 0.1, "--slo-ttft-ms", 20_000)
PROFILES = """model,card,mig_slices,batch,processes,requests_per_s,latency_ms
small,a100-80gb,1,4,2,100,20
small,a100-80gb,7,4,1,500,5
large,a100-80gb,3,8,1,50,90
large,a100-80gb,7,8,1,110,40
"""
DEMAND = "name,model,rate,slo_latency_ms\n<b>a</b>,small,250,30\nb,large,50,100\n"


@pytest.fixture
def tables(tmp_path):
    (tmp_path / "profiles.csv").write_text(PROFILES)
    (tmp_path / "demand.csv").write_text(DEMAND)
    return "--profiles", tmp_path / "profiles.csv", "--demand", tmp_path / "demand.csv"


def test_the_published_scenario_gets_its_optimum_and_covers_each_demand(size):
    folder = Path(__file__).resolve().parents[5] / "shared/data/packing"
    if not folder.is_dir():
        pytest.skip("ParvaGPU's profiles are not in ../shared/data/packing")
    [row] = size(
        "--profiles", folder / "profiles.csv", "--demand", folder / "demand_5.csv"
    ).values()
    assert (row["gpus"], len(row["layout"]), row["optimality_gap_pct"]) == (12, 12, 0)
    assert (row["label"], row["basis"], row["recommended"]) == ("predicted", "imported", True)
    served = Counter()
    for card in row["layout"]:
        assert sum(each["mig_slices"] for each in card) <= 7
        for each in card:
            assert each["batch"] >= 1 <= each["processes"]
            served[each["model"]] += each["safe_load"]
    assert all(served[group["model"]] >= group["total_load"] for group in row["groups"])


def test_a_spare_is_an_empty_card_that_is_paid_for(size, tables):
    [row] = size(*tables, "--spares", 1, "--price-per-hour", 2).values()
    assert (row["gpus"], row["cost_per_hour"], row["layout"][-1]) == (2, 4, [])
    optimal = size(*NVIDIA, "--models", 30, "--spares", 2, "--price-per-hour", 1)["optimal"]
    assert (optimal["gpus"], optimal["cost_per_hour"], optimal["layout"][6:]) == (8, 8, [[], []])


def test_a_way_of_equal_tenants_has_a_place_for_each_copy(size):
    rows = size(*NVIDIA, "--models", 12)
    layout = rows["optimal"]["layout"]
    assert [len(card) for card in layout] == [5, 5, 2]
    instances = [each for card in layout for each in card]
    assert [each["copy"] for each in instances] == list(range(1, 13))
    assert {(each["model"], each["share"], each["load"]) for each in instances} == {
        ("qwen3-4b", 0.2, 0.1)
    }
    assert (rows["optimal"]["label"], rows["overpack"]["layout"]) == ("predicted", None)


def test_a_fleet_too_large_to_list_still_has_its_mixes(size):
    row = size(*NVIDIA, "--models", 1_000_000)["optimal"]
    assert (row["layout"], [mix["cards"] for mix in row["mixes"]]) == (None, [200_000])


def test_the_page_draws_each_card_and_a_name_stays_text(cotenant, tables, tmp_path):
    assert cotenant("plan", "size", *tables, "--report", tmp_path / "plan.html")[0] == 0
    page = (tmp_path / "plan.html").read_text()
    assert (page.count('class="card"'), "<b>a</b>" in page) == (1, False)
    assert "&lt;b&gt;a&lt;/b&gt;" in page


def test_the_files_of_a_table_hold_its_mig_layout(cotenant, size, tables, tmp_path):
    [row] = size(*tables, "--deploy", tmp_path / "fleet").values()
    files = (tmp_path / "fleet/gpu-operator").glob("*.yaml")
    maps = [each for file in files for each in yaml.safe_load_all(file.read_text())]
    [config] = [yaml.safe_load(each["data"]["config.yaml"]) for each in maps if "data" in each]
    written = [part["mig-devices"] for parts in config["mig-configs"].values() for part in parts
               if part.get("mig-devices")]  # fmt: skip
    assert written == [Counter(each["mig_profile"] for each in card) for card in row["layout"]]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (("--way", "mig"), "--deploy"),
        (("--table", "nvidia-rtx-pro-6000"), "--profiles"),
        (("--study", "abc"), "--study"),
        (("--spares", -1), "--spares"),
        (("--plan", "abc"), "--plan"),
        (("--isolation", "total"), "isolation"),
    ],
)
def test_options_that_cannot_hold_together_are_refused(cotenant, tables, arguments, named):
    code, _, err = cotenant("plan", "size", *tables, *arguments)
    assert (code, named in err) == (2, True)


def test_an_impossible_demand_names_the_service_and_its_limit(cotenant, tables):
    tables[3].write_text(DEMAND.replace("50,100", "50,39"))
    code, _, err = cotenant("plan", "size", *tables)
    assert (code, "b" in err.split(":")[1], "39" in err, "40" in err) == (2, True, True, True)


CARDS = """model,card,share,mode,requests_per_s,latency_ms
small,l4,,,100,20
large,h100-sxm,,,50,90
large,a30,,,10,500
"""


def test_unlike_cards_are_combined_only_by_price(cotenant, size, tables):
    tables[1].write_text(CARDS)
    code, _, err = cotenant("plan", "size", *tables)
    assert (code, "--price-per-hour" in err) == (2, True)
    prices = [f"--price-per-hour={each}" for each in ("l4=1", "h100=4", "a30=2")]
    rows = size(*tables, *prices, "--spares", 1).values()
    assert [(row["verdict"], row["gpus"], row["cost_per_hour"]) for row in rows] == [
        ("not_measured", None, None),
        ("not_measured", None, None),
        ("fits", 6, 12),
    ]
    printed = cotenant("plan", "size", *tables, *prices)[1]
    assert re.findall(r"(\d) +exclusive on (\S+) ", printed) == [("3", "l4"), ("1", "h100-sxm")]


@pytest.mark.parametrize(("mode", "verdict"), [("mps", "fits"), ("time_slicing", "risky")])
def test_a_table_cannot_show_what_neighbours_without_a_cap_take(size, tmp_path, mode, verdict):
    (table := tmp_path / "p.csv").write_text(f"{CARDS.splitlines()[0]}\nbert,l4,0.5,{mode},100,20")
    row = size("--profiles", table, "--rate", 200, "--slo-latency-ms", 30)[mode]
    assert (row["verdict"], row["recommended"]) == (verdict, verdict == "fits")
    assert [each["model"] for each in row["layout"][0]] == ["bert", "bert"]
    assert row["groups"][0]["slo_percentile"] is None


def test_a_batch_job_takes_no_load_from_the_options():
    file = InputFile("d.csv", b"model,kind,share\na,Batch,0.5\nb,,\n")
    demands, _ = read_demands(file, {"rate": 2, "slo_ttft_ms": 500, "count": 3})
    assert [(e.rate, e.slo_ttft_ms, e.count) for e in demands] == [(None, 0, 3), (2, 500, 3)]
