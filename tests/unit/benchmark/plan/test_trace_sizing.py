"""A trace's servers are sized for the requests that can really be in flight."""

import json
from pathlib import Path

import pytest

from cotenant.benchmark.plan.build import plan_run
from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue, bundled_folder
from cotenant.config.traces import first_seconds

CASE = Path(__file__).parents[5] / "shared/cases/trace-one-long-prompt/templates"
SHORT, LONG = (1072, 208), (13_872, 208)
# With 128 tokens for the chat template and a spare block of 16.
SHORT_TOKENS, LONG_TOKENS = 1424, 14_224


@pytest.fixture
def planned(own_templates):
    def plan(lengths, gap_s=1, mode="hami", **params):
        lines = (
            {"timestamp": 1000 * gap_s * n, "input_length": prompt, "output_length": reply}
            for n, (prompt, reply) in enumerate(lengths)
        )
        own_templates("traces/ours.jsonl", "\n" + "\n".join(map(json.dumps, lines)))
        return plan_run(Catalogue(), mode, {"site": "example-gpu", "trace": "ours"} | params)

    return plan


def caches(plan):
    return [tenant.serving.kv_cache_tokens for tenant in plan.tenants]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "dynamo"])
def test_one_long_prompt_is_counted_once(planned, engine):
    run_plan = planned([LONG, *[SHORT] * 99], engine=engine)
    assert caches(run_plan) == [LONG_TOKENS + 15 * SHORT_TOKENS, 16 * SHORT_TOKENS]


def test_a_copy_of_an_engine_is_sized_like_the_engine(planned, own_templates):
    own_templates("engines/mine.yaml", (bundled_folder() / "engines/vllm.yaml").read_text())
    assert caches(planned([LONG, *[SHORT] * 99], engine="mine"))[1] == 16 * SHORT_TOKENS


def test_the_cache_holds_as_many_requests_as_the_suite_lets_a_server_work_on(
    planned, own_templates
):
    own_templates(
        "suites/wide.yaml",
        "{description: d, concurrency: [4], trials: 1, duration_s: 60, max_sequences: 12}",
    )
    assert caches(planned([SHORT] * 100, suite="wide")) == [12 * SHORT_TOKENS] * 2


def test_requests_take_whole_blocks_of_the_workloads_size(planned, own_templates):
    bundled = (bundled_folder() / "workloads/qwen3-4b.yaml").read_text()
    own_templates("workloads/mine.yaml", bundled + "args: [--block-size=256]")
    # 1408 tokens fill six blocks, and one more is spare.
    assert caches(planned([SHORT] * 100, model="mine")) == [16 * 7 * 256] * 2


def test_every_tenants_cache_holds_the_servers_whole_context(planned):
    assert caches(planned([LONG, SHORT])) == [LONG_TOKENS, LONG_TOKENS]


def test_requests_further_apart_than_their_timeout_are_never_in_flight_together(planned):
    assert caches(planned([LONG] * 12, gap_s=250, mode="exclusive")) == [LONG_TOKENS]


def test_llamacpp_keeps_room_for_the_longest_request_in_each_slot(planned):
    run_plan = planned([(3872, 208), *[SHORT] * 9], model="smollm2-135m", concurrency=4)
    assert caches(run_plan) == [2 * 4224] * 2


def test_the_context_is_that_of_the_longest_request(planned):
    run_plan = planned([(40_000, 10), (100, 5000)], concurrency=2)
    assert run_plan.tenants[0].serving.context_tokens == 40_138


def test_a_cache_that_cannot_fit_names_the_trace_and_the_params(planned):
    with pytest.raises(InputError, match=r"the trace ours .*`concurrency`.*`trace_max_tokens`"):
        planned([LONG] * 40)
    assert planned([LONG] * 40, concurrency=8).tenants


def test_requests_beyond_the_context_are_named_by_line_and_can_be_left_out(planned):
    lengths = [SHORT, (87_000, 200), SHORT, SHORT, (40_800, 33), (40_800, 32)]
    message = (
        "2 of the 6 requests of ours: line 3 has 87200, line 6 has 40833.*trace_max_tokens=40832"
    )
    with pytest.raises(InputError, match=message):
        planned(lengths)
    run_plan = planned(lengths, trace_max_tokens=40_832)
    assert (run_plan.trace.left_out, run_plan.trace.requests_by_tenant) == (2, [2, 2])
    assert plan_run(Catalogue(), "hami", run_plan.settings) == run_plan
    requests = first_seconds(Catalogue().trace("ours").requests, 6, 40_832)
    assert [each.at_s for each in requests] == [0, 2, 3, 5]
    with pytest.raises(InputError, match="every request of ours is longer than 9"):
        planned(lengths, trace_max_tokens=9)


def test_the_limit_is_only_for_a_trace(catalogue):
    with pytest.raises(InputError, match="trace_max_tokens: it is for the arrival trace"):
        plan_run(
            catalogue, "cpu_shared", {"site": "example", "arrival": "closed", "trace_max_tokens": 9}
        )


@pytest.mark.skipif(not CASE.is_dir(), reason="the shared cases are not beside this checkout")
def test_the_shared_case(cotenant, monkeypatch):
    monkeypatch.setenv("COTENANT_TEMPLATES", str(CASE))
    run = ("run", "bench_hami", "--dry-run", "--set", "site=example-gpu", "--set")
    assert cotenant(*run, "trace=long-tail")[0] == 0
    code, _, err = cotenant(*run, "trace=too-long")
    assert (code, "line 12 has 87200" in " ".join(err.split())) == (2, True)
    code, _, err = cotenant(*run, "trace=too-long", "--set", "trace_max_tokens=40832")
    assert (code, "leaves out 1 of the 20 requests" in err) == (0, True)
