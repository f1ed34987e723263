"""Tables as people save them, read without a warehouse."""

import pytest

from cotenant.common.errors import InputError
from cotenant.exchange.importers import published
from cotenant.exchange.importers.sources import read_sources, split_settings, study_name

CLEAN = "arm,tenants,concurrency,tokens_per_s,ttft_p50_ms\nmps,2,4,1200.5,1.25\nmps,2,8,1300,\n"
FAULT = "arm,fault,trials,victim_healthy_trials,canary_healthy_trials,victim_max_gap_ms\n"


@pytest.fixture
def read(tmp_path):
    def call(content, **given):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_sources([path], split_settings(given)[1], {})[0]

    return call


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(",", ";").replace(".", ",").replace("1300", "1.300"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        "\ufeffResults, March\n\n" + CLEAN.replace("\n", "\n,,,,\n"),
        CLEAN.replace("ttft_p50_ms", "TTFT p50 (ms)").replace("tokens_per_s", "Tokens/s"),
        CLEAN.replace("1200.5", '"1,200.5"').replace("1300,", "1300,n/a").replace("25", "25 ms"),
        CLEAN.replace("mps,2,8", " MPS , 2.0, 8"),
        CLEAN.replace("concurrency", "concurrency_per_model")
        .replace(",4,", ",2,")
        .replace(",8,", ",4,"),
    ],
)
def test_another_spelling_gives_the_same_points(read, saved):
    points = [entry.point for entry in read(saved).entries]
    figures = [(p["load"], p["tokens_per_s"], p["ttft_p50_ms"], p["requests"]) for p in points]
    assert figures == [(4, 1200.5, 1.25, None), (8, 1300, None, None)]
    assert read(saved).digest == read(CLEAN).digest


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("a,b\n1,2\n", "no row names"),
        ("arm,concurrency,total_tps\na,1,2\n", "no column tokens_per_s"),
        ("arm;load;tokens_per_s\na;1;1.200\n", "line 2: .* decimal"),
        (CLEAN + "Grand Total,4,12,2500.5,\n", "line 4: a row of totals"),
        (CLEAN[:-3], "line 3: 4 cells"),
        (CLEAN + 'mps,"2,9,1,1\n', "not valid CSV"),
        (CLEAN.replace("1300", "-1"), "line 3: tokens_per_s cannot be '-1'"),
        (CLEAN.replace("1300", "1e999"), "too large"),
        (CLEAN.replace(",8,", ",4,"), "lines 2 and 3 .* mps at load 4"),
        (CLEAN.replace("tenants", "load"), "both 2 and 4"),
        (CLEAN.replace("ttft_p50_ms", "window_tps_per_gpu"), "keep one"),
        ("arm,load,tokens_per_s\na,0.5,1\n", "needs the column arrival"),
        ("arm,load,tokens_per_s,requests,output_tokens\na,1,1,2,32\na,2,1,3,48\n", "osl or total"),
        (FAULT + "a,trap,2,3,2,\n", "do not fit"),
        (FAULT + "a,tarp,2,2,2,\n", "the nearest is 'trap'"),
        pytest.param(CLEAN + "a,1,1,1,1\n" * 20_000, "limit of 20000 rows", id="long"),
    ],
)
def test_a_wrong_or_ambiguous_table_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_labels_come_from_columns_then_options_then_the_mode(read):
    rates = "arm,request_rate_per_s,tokens_per_s\ncpu_quota,0.5,3\n"
    [entry] = read(rates, round=2, model="m").entries
    assert (entry.run.device_kind, entry.run.round, entry.point["concurrency"]) == ("cpu", 2, None)
    assert entry.run.settings == {"model": "m", "arrival": "poisson"}
    assert read(CLEAN, arm="other").entries[0].run.arm == "mps"
    unknown = CLEAN.replace("mps", "mine")
    assert "labelled gpu" in read(unknown).notes[0]
    assert read(unknown, device_kind="CPU").entries[0].run.device_kind == "cpu"


def test_a_harmed_canary_makes_the_trial_a_node_fault(read):
    [entry] = read(FAULT + "a,trap,4,2,3,70\n").entries
    verdicts = [trial.row["verdict"] for trial in entry.trials]
    assert verdicts == ["fatal", "survived", "survived", "node_fault"]


def test_a_study_is_named_after_its_first_file(tmp_path):
    files = ("x_throughput.csv", "x-Faults.csv", "faults.csv", "hami-a100.csv")
    names = [study_name(None, tmp_path / name) for name in files]
    assert names == ["x", "x", "faults", "hami-a100-own"]
    with pytest.raises(InputError, match="published study"):
        study_name("HAMI_A100", tmp_path)


@pytest.mark.parametrize(
    ("file", "name", "place"),
    [
        ("hami_throughput", "hami-a100", 0),
        ("hami_faults", "hami-a100", 1),
        ("nvidia_a100_sweep", "nvidia-a100", 0),
        ("nvidia_sizing_sweep", "nvidia-rtx-pro-6000", 0),
    ],
)
def test_the_shipped_figures_are_the_published_ones(read, published_tables, file, name, place):
    source = read((published_tables / f"{file}.csv").read_bytes())
    shipped = published.published_study(name).sources[place]
    assert source.credit == shipped.credit
    for users, bundled in zip(source.entries, shipped.entries, strict=True):
        assert bundled.run == users.run
        rows = [
            [entry.point | {"flags": None}] if entry.point else
            [row for trial in entry.trials for row in (trial.row, *trial.neighbours)]
            for entry in (users, bundled)
        ]  # fmt: skip
        assert rows[1] == [pytest.approx(row, abs=0.0051) for row in rows[0]]


def test_credit_follows_the_figures_and_not_the_columns(read, published_tables):
    header, *lines = (published_tables / "nvidia_a100_sweep.csv").read_text().splitlines()
    users = "exclusive,8,1,615.71.09,64,64,1,5,6,7,,"
    assert read(f"{header}\n{users}").credit is None
    mixed = read("\n".join([header, *lines, users]))
    assert "NVIDIA" in mixed.credit
    assert "gpu_product" not in mixed.entries[-1].run.versions


@pytest.mark.parametrize("file", ["nvidia_a100_cost", "nvidia_mps_faults", "nvidia_sizing_poisson"])
def test_another_kind_of_table_is_refused_with_the_missing_columns(read, published_tables, file):
    with pytest.raises(InputError, match=r"not a table .* no column"):
        read((published_tables / f"{file}.csv").read_bytes())


def test_audit_flags_and_the_worst_tenants_latency_are_imported(read):
    table = "arm,concurrency,tokens_per_s,worst_ttft_p99_ms,rankable,audit_flags,barred\n"
    table += 'a,2,9,3000,true,"[""few_requests"", ""throttling""]","[""tokens_per_s""]"\n'
    table += 'a,4,9,,true,"[""throttling""]",[]\nb,2,9,,false,,\n'
    points = [entry.point for entry in read(table).entries]
    assert [list(point["flags"]) for point in points] == [["throttling"], [], ["not_rankable"]]
    assert points[0]["stated_worst_ttft_p99_ms"] == 3000


def test_with_both_decimal_marks_an_ambiguous_number_is_refused(read):
    with pytest.raises(InputError, match="decimal"):
        read('arm,concurrency,tokens_per_s\na,1,"1.200"\na,2,"950,5"\na,3,0.95\n')
