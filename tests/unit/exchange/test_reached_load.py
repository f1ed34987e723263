"""A point is flagged unless its load really ran, as judged from records or from a summary alone."""

import json
import random
import re
from itertools import accumulate

import pytest

from tests.support.tool_results import aiperf_export, case, closed_loop, in_waves, points, source

pytestmark = pytest.mark.parametrize("records", [True, False], ids=["records", "summary"])


def evenly(rate, count=200):
    return [number / rate for number in range(count)]


def at_random(rate, count=200, seed=1):
    generator = random.Random(seed)
    return list(accumulate((generator.expovariate(rate) for _ in range(count - 1)), initial=0))


def with_slots(due_s, slots):
    """Return when requests of 0.5 s start, if each must wait for one of `slots` free slots."""
    starts = []
    for each in due_s:
        starts.append(max(each, starts[-slots] + 0.5) if len(starts) >= slots else each)
    return starts


@pytest.mark.parametrize(
    ("phase", "starts", "level"),
    [
        (closed_loop(4), in_waves(4, 10), ("closed", 4)),
        (closed_loop(8), in_waves(8, 1), ("closed", 8)),
        (closed_loop(4) | {"concurrency_ramp": {"duration": 1}}, in_waves(4, 40), ("closed", 4)),
        ({"type": "constant", "rate": 5}, evenly(5), ("constant", 5)),
        ({"type": "constant", "rate": 1, "concurrency": 1}, evenly(1), ("constant", 1)),
        ({"type": "poisson", "rate": 5}, at_random(5), ("poisson", 5)),
        ({"type": "poisson", "rate": 5, "concurrency": 64}, at_random(5), ("poisson", 5)),
        ({"type": "user_centric", "rate": 5, "users": 9}, evenly(5), ("user_centric", 5)),
        ({"type": "fixed_schedule"}, evenly(2, 1000), ("trace", 2)),
    ],
)
def test_a_load_that_ran_is_not_flagged(tmp_path, records, phase, starts, level):
    [point] = points(aiperf_export(tmp_path, starts, phase, records=records))
    assert (point["arrival"], point["load"]) == level
    assert "load_not_reached" not in point["flags"]


@pytest.mark.parametrize(
    ("phase", "starts", "reason"),
    [
        (closed_loop(64), in_waves(10, 1), "64 requests .* only 10 "),
        # Users who think between the turns of a conversation.
        (closed_loop(8), in_waves(8, 20, every_s=2), r"on average 2\.?\d* were in flight"),
        (closed_loop(4) | {"concurrency_ramp": {"duration": 3}}, in_waves(4, 20), "3 of its 10 s"),
        ({"type": "constant", "rate": 5, "rate_ramp": 60}, evenly(5), "changing all the time"),
        ({"type": "poisson", "rate_series": {"path": "a"}}, evenly(5), "changing all the time"),
        ({"type": "constant", "rate": 500}, evenly(50, 5000), r"500 requests/s .* but (50|49\.8)"),
        ({"type": "poisson", "rate": 10}, evenly(8, 800), r"10 requests/s .* but (8|7\.97) were"),
        ({"type": "constant", "rate": 9, "duration": 40}, evenly(5), "9 requests/s were asked"),
        ({"type": "user_centric", "rate": 40, "concurrency": 2}, in_waves(2, 20), "40 requests/s"),
        (
            {"type": "poisson", "rate": 5, "concurrency": 4},
            with_slots(at_random(5), 4),
            "limit of 4 .* held",
        ),
        ({"type": "fixed_schedule", "concurrency": 2}, in_waves(2, 20), "held requests back"),
    ],
)
def test_a_load_that_did_not_run_is_flagged(tmp_path, records, phase, starts, reason):
    folder = aiperf_export(tmp_path, starts, phase, records=records)
    [point] = points(folder, judged={"slo_ttft_ms": 500})
    assert re.search(reason, point["flags"]["load_not_reached"])
    assert point["slo_met"] is None


def test_a_rate_that_a_limit_always_held_back_is_a_closed_loop(tmp_path, records):
    capped = {"type": "poisson", "rate": 40, "concurrency": 2}
    found = source(aiperf_export(tmp_path, in_waves(2, 20), capped, records=records))
    [entry] = found.entries
    assert [entry.point[name] for name in ("arrival", "load", "flags")] == ["closed", 2, {}]
    assert entry.tenant_points[0]["request_rate_per_s"] is None
    assert re.search("only 4 .* closed loop of 2", " ".join(found.notes))


def test_one_held_back_tenant_flags_the_point(tmp_path, records):
    rate = {"type": "constant", "rate": 8}
    aiperf_export(tmp_path / "a", evenly(8, 80), rate, records=records)
    aiperf_export(tmp_path / "b", in_waves(2, 20), rate | {"concurrency": 2}, records=records)
    [point] = points(tmp_path)
    assert point["flags"]["load_not_reached"].startswith(f"{tmp_path.name}/b: 8 requests/s")


def test_a_load_that_the_user_states_is_checked_too(tmp_path, records):
    folder = aiperf_export(tmp_path, in_waves(2, 20), records=records)
    assert points(folder, concurrency=2)[0]["flags"] == {}
    assert list(points(folder, concurrency=16)[0]["flags"]) == ["load_not_reached"]


def test_the_shared_case_and_analyze_say_what_ran(cotenant, tmp_path, records):
    folder = case("aiperf-rate-with-cap") / "capped"
    assert [(each["arrival"], each["load"]) for each in points(folder)] == [("closed", 2)]
    missed = aiperf_export(tmp_path, evenly(5), {"type": "constant", "rate": 50}, records=records)
    code, out, stderr = cotenant("analyze", missed, "--slo-ttft-ms", 500, "--format", "json")
    if records:
        assert (json.loads(out)["slo_met"], "but 5 were sent" in stderr) == (None, True)
    else:
        assert (code, "not its records" in stderr) == (2, True)
