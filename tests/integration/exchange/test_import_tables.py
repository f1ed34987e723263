"""`cotenant import` of tidy tables and of the published studies."""

import json

import pytest

from cotenant.common.errors import InputError
from cotenant.exchange.importers import published
from cotenant.warehouse.reading import find_subject
from tests.support.stored_run import HIGH, LOW, pair

TABLE = "arm,tenants,concurrency,tokens_per_s,note\nmps,2,4,100.5,first\nmig,2,4,90,second\n"
RATIO = """
    SELECT ratio FROM results.comparisons
    WHERE (study_id, arm, baseline, figure, load) = (%s, %s, %s, %s, %s)
          AND basis LIKE %s AND scenario LIKE %s"""
CACHED = """
    SELECT r.arm, settings ->> 'suite' AS suite, count(*) AS points
    FROM results.points p JOIN results.runs r USING (run_id)
    WHERE r.study_id = %s AND 'cache_hits' = ANY (audit_flags) GROUP BY 1, 2"""


@pytest.fixture
def imported(cotenant):
    def call(*arguments):
        code, out, messages = cotenant("import", *arguments, "--format", "json")
        assert code == 0, messages
        return json.loads(out)[0] | {"messages": messages}

    return call


@pytest.fixture
def table(tmp_path):
    def write(name, text=TABLE):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.fixture
def rates(rows):
    query = "SELECT tokens_per_s FROM results.points WHERE study_id = %s ORDER BY 1"
    return lambda found: [row["tokens_per_s"] for row in rows(query, found["study_id"])]


def test_the_hami_tables_end_in_one_credited_study(imported, published_tables, rows):
    first = imported(published_tables / "hami_throughput.csv")
    second = imported(published_tables / "hami_faults.csv")
    assert (first["points"], second["fault_trials"]) == (60, 36)
    assert first["study_id"] == second["study_id"]
    assert "summed_tps_per_gpu_sd" in first["messages"]
    [study] = rows("SELECT * FROM results.studies WHERE study_id = %s", first["study_id"])
    assert (study["name"], study["origin"], study["status"]) == ("hami", "imported", "succeeded")
    assert study["credit"].count("HAMi Authors") == 1
    assert (study["arms"][0], study["modes"][0]) == ("native_single", "exclusive")
    [mps] = rows(
        """SELECT p.*, r.settings, cells FROM results.points p JOIN results.runs r USING (run_id)
           JOIN results.imported_rows USING (point_id)
           WHERE p.study_id = %s AND p.arm = 'mps_v2' AND execution = 'graph'""",
        study["study_id"],
    )
    assert (mps["tokens_per_s"], mps["failed_requests"], mps["verified"]) == (None, None, False)
    assert (round(mps["tokens_per_s_summed"]), round(mps["tokens_per_s_span"])) == (449, 399)
    assert (round(mps["overlap_pct"]), mps["trials"], mps["requests"]) == (72, 3, 480)
    assert (mps["settings"]["gpus"], mps["settings"]["percentiles"]) == (2, "mean_of_tenants")
    assert mps["cells"]["summed_tps_per_gpu_sd"].startswith("13.92")
    traps = rows(
        """SELECT arm, verdict, survived_trials, round(longest_stall_ms) FROM results.faults
           WHERE study_id = %s AND fault = 'trap' ORDER BY 1""",
        study["study_id"],
    )
    assert [tuple(row.values()) for row in traps] == [
        ("hami_unlimited", "survived", 2, 51),
        ("mps_v3_shared", "fatal", 0, None),
        ("mps_v3_static", "fatal", 0, None),
        ("native_pair", "survived", 2, 55),
    ]


def test_a_published_study_needs_no_file_and_is_stored_once(imported, engine, analyst, rows):
    found = imported("hami-a100", "--set", "isolation=crashes", "--baseline", "exclusive")
    assert str(published.import_published(engine, "HAMi_A100")) == found["study_id"]
    assert imported("hami-a100")["status"] == "already there"
    [study] = rows("SELECT * FROM results.studies WHERE name = 'hami-a100'")
    assert study["settings"]["isolation"] == "crashes"
    assert study["settings"]["baseline"] == ["native_single"]
    assert len(rows("SELECT 1 FROM results.points WHERE study_id = %s", study["study_id"])) == 60
    for text in ("Hami_a100", found["study_id"], found["study_id"][:10].upper(), None):
        assert find_subject(analyst, text) == study["study_id"]
    with pytest.raises(InputError, match=r"no study or run .* \(hami-a100\)"):
        find_subject(analyst, "' OR true --")


def test_a_changed_file_is_never_mixed_in_and_replaces_only_if_asked(
    imported, cotenant, table, rates
):
    first = imported(table("sweep.csv"))
    saved_anew = TABLE.replace(",", ";").replace(".", ",")
    assert imported(table("sweep.csv", saved_anew))["status"] == "already there"
    changed = table("sweep.csv", TABLE.replace("100.5", "120"))
    second = imported(changed)
    assert (second["study"], imported(changed)["study"]) == ("sweep-2", "sweep-2")
    assert (rates(first), rates(second)) == ([90, 100.5], [90, 120])
    code, _, messages = cotenant("import", changed, "--study", "sweep")
    assert (code, "--replace" in messages) == (2, True)
    imported(table("sweep.csv", "arm,concurrency,tokens_per_s\nmps,4,7\n"), "--replace")
    assert rates(first) == [7]


def test_one_bad_path_or_option_stores_nothing(cotenant, table, rows):
    good = table("whole.csv")
    for more in (
        [table("bad.csv", TABLE.replace("90", "ninety"))],
        [table("clash.csv", TABLE.replace("90", "91"))],
        ["--baseline", "nobody"],
        ["--set", "margin_pct=0"],
        ["absent.csv"],
    ):
        assert cotenant("import", good, *more)[0] == 2
    assert rows("SELECT 1 FROM results.studies WHERE name LIKE 'whole%%'") == []


def test_points_and_faults_come_back_from_their_own_csv(imported, cotenant, table, rows, attempt):
    attempt.finish({LOW: pair(), HIGH: pair()}, after="violated")
    query = f"SELECT * FROM results.points WHERE run_id = '{attempt.run_id}' ORDER BY load"
    found = imported(table("back.csv", cotenant("sql", query, "--format", "csv")[1]))
    again = rows(
        "SELECT * FROM results.points WHERE study_id = %s ORDER BY load", found["study_id"]
    )
    same = "mode device_kind tenants load requests output_tokens tokens_per_s ttft_p99_ms fairness"
    for before, after in zip(rows(query), again, strict=True):
        assert [after[name] for name in same.split()] == [before[name] for name in same.split()]
        assert (after["origin"], after["rankable"]) == ("imported", False)

    matrix = "SELECT arm, fault, verdict, trials, survived_trials, longest_stall_ms "
    matrix += "FROM results.faults WHERE study_id = '{}' ORDER BY 1, 2"
    source = matrix.format(imported("hami-a100")["study_id"])
    found = imported(table("matrix.csv", cotenant("sql", source, "--format", "csv")[1]))
    assert rows(matrix.format(found["study_id"])) == rows(source)


@pytest.mark.parametrize("source", ["files", "shipped"])
def test_the_published_ratios_follow_from_the_imported_metrics(imported, rows, request, source):
    hami, nvidia = "hami-a100", "nvidia-a100"
    if source == "files":
        folder = request.getfixturevalue("published_tables")
        hami, nvidia = folder / "hami_throughput.csv", folder / "nvidia_a100_sweep.csv"
    hami = imported(hami, "--baseline", "native_pair")["study_id"]
    nvidia = imported(nvidia)["study_id"]

    def percent(study_id, arm, baseline, figure, load, basis="device", scenario="%"):
        [row] = rows(
            RATIO, study_id, arm, baseline, f"tokens_per_s_{figure}", load, f"%{basis}%", scenario
        )
        return round(100 * row["ratio"], 1)

    graph = "%fixed_cache%graph%"
    assert percent(hami, "hami_50", "native_pair", "summed", 8, scenario=graph) == 100.1
    assert percent(hami, "mps_v2", "native_pair", "summed", 8, scenario=graph) == 133.9
    assert percent(hami, "mps_v2", "native_pair", "span", 8, scenario=graph) == 119.4
    fractions = (nvidia, "kai_gpu_fractions_fork", "exclusive", "summed", 2)
    assert (percent(*fractions), percent(*fractions, "tenant")) == (63.5, 129.6)
    assert rows(CACHED, hami) == [{"arm": "native_single", "suite": "standard", "points": 8}]


def test_folders_add_arms_and_rounds_but_never_count_twice(
    imported, cotenant, aiperf_samples, rows
):
    pair, to = sorted(aiperf_samples.glob("pair-*")), ["--study", "folders", "--mode", "cpu_shared"]
    found = imported(*pair, *to)
    assert imported(*pair, *to)["status"] == "already there"
    code, _, messages = cotenant("import", *pair, *to, "--set", "round=2")
    assert (code, "already holds the requests" in messages) == (2, True)
    imported(aiperf_samples / "single", "--study", "folders", "--mode", "cpu_exclusive")
    imported(*pair, *to, "--set", "model=named", "--replace")
    stored = rows(
        """SELECT arm, model, (SELECT count(*) FROM results.requests WHERE run_id = r.run_id),
                  (SELECT count(*) FROM results.artifacts WHERE run_id = r.run_id) AS files
           FROM results.runs r WHERE study_id = %s ORDER BY 1""",
        found["study_id"],
    )
    assert [tuple(row.values()) for row in stored] == [
        ("cpu_exclusive", "smollm2-135m", 20, 3),
        ("cpu_shared", "named", 32, 6),
    ]
