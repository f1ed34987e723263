"""How GuideLLM's reports become points."""

import json

import pytest

from cotenant.common.errors import InputError
from tests.support.tool_results import guidellm_benchmark, guidellm_report, points, saved, source

EIGHT = {"type_": "concurrent", "streams": 8}


@pytest.fixture
def report(tmp_path):
    return lambda *each, **more: saved(tmp_path / "b.json", guidellm_report(*each, **more))


def test_the_figures_are_of_successful_requests_and_in_our_units(report):
    [entry] = source(report(guidellm_benchmark(EIGHT, errored=1, incomplete=8))).entries
    expected = {
        "requests": 200,
        "failed_requests": 1,
        "input_tokens": 104_000,
        "output_tokens": 20_000,
        "ttft_p50_ms": 20,
        "ttft_p99_ms": 45,
        "itl_p50_ms": 20.5,
        "itl_p99_ms": 22,
        "latency_p50_ms": 2000,
        "latency_p99_ms": 2500,
        "load": 8,
        "flags": {},
        # The window also holds the tokens of the requests that its end cut off.
        "tokens_per_s_summed": 400,
        "tokens_per_s": 408,
    }
    assert {name: entry.point[name] for name in expected} == expected
    assert entry.run.settings == {"model": "demo", "input_tokens": 512, "output_tokens": 100}


@pytest.mark.parametrize(
    ("strategy", "more", "expected"),
    [
        ({"type_": "synchronous"}, {"served": 0.5}, ("closed", 1, [])),
        ({"type_": "throughput", "max_concurrency": 8}, {}, ("closed", 8, [])),
        ({"type_": "throughput"}, {}, ("closed", 8, [])),
        ({"type_": "throughput", "max_concurrency": 99}, {}, ("closed", 99, ["load_not_reached"])),
        ({"type_": "constant", "rate": 4.0000001, "max_concurrency": 512}, {}, ("constant", 4, [])),
        ({"type_": "poisson", "rate": 4}, {"incomplete": 8}, ("poisson", 4, [])),
        (
            {"type_": "poisson", "rate": 9},
            {"incomplete": 250},
            ("poisson", 9, ["load_not_reached"]),
        ),
        ({"type_": "constant", "rate": 9, "max_concurrency": 8}, {}, ("closed", 8, [])),
        (EIGHT | {"rampup_duration": 20}, {}, ("closed", 8, ["load_not_reached"])),
        (EIGHT, {"errored": 9}, ("closed", 8, ["errors"])),
        ({"type_": "trace"}, {}, ("trace", 4, [])),
    ],
)
def test_each_strategy_gives_its_load(report, strategy, more, expected):
    [point] = points(report(guidellm_benchmark(strategy, **more)))
    assert (point["arrival"], point["load"], list(point["flags"])) == expected


def test_a_slow_reply_does_not_excuse_requests_that_were_never_sent(report):
    stalled = guidellm_benchmark({"type_": "constant", "rate": 5}, incomplete=8, request_latency=20)
    assert list(points(report(stalled))[0]["flags"]) == ["load_not_reached"]


def test_a_latency_of_zero_is_missing(report):
    unstreamed = guidellm_benchmark(EIGHT, time_to_first_token_ms=0, inter_token_latency_ms=0)
    [entry] = source(report(unstreamed)).entries
    assert (entry.point["ttft_p99_ms"], entry.point["itl_p50_ms"]) == (None, None)
    assert entry.run.settings["streaming"] is False


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ("prompt_tokens=64,output_tokens=100", {"input_tokens": 64}),
        ('{"prompt_tokens": 64, "output_tokens": 100}', {"input_tokens": 64}),
        ("org/chats", {"input_tokens": 520, "dataset": "org/chats"}),
        ({"kind": "json_file", "path": "a.json"}, {"input_tokens": 520, "dataset": "a.json"}),
    ],
)
def test_the_data_argument_gives_the_workload(report, data, settings):
    [entry] = source(report(guidellm_benchmark(EIGHT), data=data)).entries
    assert entry.run.settings == {"model": "demo", "output_tokens": 100} | settings


def test_analyze_takes_one_benchmark_by_number(cotenant, report):
    path = report(guidellm_benchmark(EIGHT), guidellm_benchmark(EIGHT, 5, minute=1))
    assert "--phase 1 to 2" in cotenant("analyze", path)[2]
    _, out, _ = cotenant("analyze", path, "--phase", 2, "--format", "json")
    assert json.loads(out)["tokens_per_s_summed"] == 500


def test_an_unknown_version_or_strategy_or_an_empty_report_is_refused(report):
    for path, cause in (
        (lambda: report(guidellm_benchmark(EIGHT), version=3), "of version 3"),
        (lambda: report(guidellm_benchmark({"type_": "waves"})), "strategy 'waves'"),
        (report, "holds no benchmark"),
    ):
        with pytest.raises(InputError, match=cause):
            source(path())
