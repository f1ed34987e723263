"""Queue simulations that are small enough to work out on paper."""

import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from cotenant.planning.queueing import simulation
from cotenant.planning.sweep import run_cases
from tests.support.bursts import Simulated, sweep_of

ONE_GPU = {"gpus_per_node": 1, "waiting_policy": "infinite"}
# A last arrival that needs nothing ends the window at 10 h.
LAST = (10, 0, 0)


def test_ideal_sharing_is_free():
    simulated = Simulated([(0, 4, 0.5), (1, 1, 0.5), (1, 1, 0.5), LAST], **ONE_GPU)
    assert simulated.jobs["finish_h"][:3] == [4, 2, 3]
    assert simulated.figures["avg_slowdown"] == 1
    assert (
        simulated.figures["cluster_utilization"]
        == simulated.figures["useful_utilization"]
        == approx(0.3)
    )


def test_speed_changes_as_a_neighbour_comes_and_goes():
    simulated = Simulated([(0, 4, 0.5), (1, 1, 0.5), LAST], mode="pairs", **ONE_GPU)
    # Together from 1 to 2.5, each does one hour's work. The first then has two hours left.
    assert simulated.jobs["finish_h"][:2] == approx([4.5, 2.5])
    assert simulated.figures["avg_slowdown"] == approx((4.5 / 4 + 1.5) / 2)
    assert simulated.figures["avg_jct"] == approx((4.5 + 1.5 + 0) / 3)
    assert simulated.figures["cluster_utilization"] == approx(0.5 * (4.5 + 1.5) / 10)
    assert simulated.figures["useful_utilization"] == approx(0.5 * (4 + 1) / 10)


def test_a_third_tenant_slows_all_three_further():
    simulated = Simulated(
        [(0, 1, 0.25), (0, 2, 0.25), (0, 3, 0.25), LAST], mode="threes", **ONE_GPU
    )
    assert simulated.jobs["finish_h"][:3] == approx([2.5, 2.5 + 1.5, 2.5 + 1.5 + 1])
    assert simulated.jobs["gpus_held"][:3] == [0.3] * 3


def test_no_gpu_holds_more_tenants_than_were_measured():
    simulated = Simulated([(0, 2, 0.1)] * 3, mode="pairs", **ONE_GPU)
    assert simulated.jobs["start_h"] == [0, 0, 3]


def test_overhead_keeps_two_halves_apart():
    assert Simulated([(0, 2, 0.5)] * 2, mode="threes", **ONE_GPU).jobs["start_h"] == [0, 2]


def test_a_capped_share_is_slow_even_alone_and_a_larger_request_takes_the_whole_gpu():
    simulated = Simulated([(0, 2, 0.25), (0, 2, 0.5), LAST], mode="slices", **ONE_GPU)
    assert simulated.jobs["gpus_held"][:2] == [0.5, 1]
    assert simulated.jobs["finish_h"][:2] == [3, 5]


def test_a_fraction_rents_a_whole_gpu_in_the_cloud_and_is_not_slowed_there():
    simulated = Simulated(
        [(0, 5, 1), (1, 2, 0.25, 26.5), LAST], mode="pairs", gpus_per_node=1, waiting_policy="zero"
    )
    assert simulated.figures["total_cloud_cost"] == approx((1 + 26.5 / 53) * 2)
    assert simulated.jobs["finish_h"][1] == 3
    assert simulated.figures["system_utilization"] == approx((5 + 2) / 10)
    assert simulated.figures["avg_slowdown"] is None


def test_backfill_plans_with_a_fractions_worst_slowdown():
    rows = [(0, 4, 0.5), (1, 1, 1), (2, 3, 0.5), (2, 2, 0.5)]
    simulated = Simulated(rows, mode="pairs", backfill=1, **ONE_GPU)
    # The GPU is reserved from 4 x 1.5. Only the last job is sure to have ended by then.
    assert simulated.jobs["start_h"] == [0, 6, 7, 2]


def test_a_reservation_keeps_its_cpus():
    rows = [(0, 2, 2, 1), (1, 1, 2, 8), (1.5, 5, 0, 4), (1.5, 0.5, 0, 4)]
    options = {"gpus_per_node": 2, "cpus_per_node": 8, "waiting_policy": "infinite"}
    assert Simulated(rows, backfill=1, **options).jobs["start_h"] == [0, 2, 3, 1.5]


@pytest.mark.parametrize("mode", ["pairs", "slices", "alone"])
def test_a_sharing_mode_does_not_affect_jobs_on_whole_gpus(mode):
    options = {"total_jobs": 2000, "arrival_rate": 9, "cluster_size": 8, "backfill": 1}
    ideal, measured = (Simulated(None, mode=each, **options) for each in ("ideal", mode))
    assert measured.figures | {"jobs_per_s": 0} == ideal.figures | {"jobs_per_s": 0}


def test_the_saving_includes_the_uncharged_trial_cost():
    rows = [(0, 3, 1), (1, 4, 1), (1.25, 4, 1), (1.25, 0.25, 1), LAST]
    trial = {"long_job_thres": 0.5, "preempt_cloud_ratio": 2, "waiting_policy": "constant-1.5"}
    simulated = Simulated(rows, gpus_per_node=1, **trial)
    assert simulated.jobs["start_h"][:4] == [0, 3, 1.25 + 0.5 + 2 * (1.5 - 0.5), 1.25]
    assert simulated.figures["total_cloud_cost"] == 0.5 + 4 + 0.25
    assert simulated.figures["uncharged_trial_cost"] == 0.5
    assert simulated.figures["saving_pct"] == pytest.approx(100 * (1 - 5.25 / 8.25))


def test_a_job_of_no_length_still_pays_for_its_data():
    rows = [(0, 3, 2), (1, 0, 2), LAST]
    simulated = Simulated(rows, gpus_per_node=2, waiting_policy="zero", data_gravity=0.25)
    assert simulated.figures["total_cloud_cost"] == 0.5
    assert simulated.figures["saving_pct"] == 0


def test_a_metric_whose_denominator_is_zero_is_none():
    figures = Simulated([(0, 1, 1), (0, 1, 1)]).figures
    assert figures["saving_pct"] is figures["avg_cloud_cost"] is None
    assert figures["cluster_utilization"] is None


def allowed_waits(simulated):
    return (
        np.array(simulated.jobs["deadline_h"])
        - simulated.jobs["runtime_h"]
        - simulated.jobs["arrival_h"]
    )


@pytest.mark.parametrize("form", ["", "_filter_cpu"])
@pytest.mark.parametrize("policy", ["linear_runtime", "linear_cost", "linear_capacity"])
def test_a_budget_allows_that_share_of_the_mean_runtime(policy, form):
    rows = [(0, 2, 1), (1, 2, 4), (2, 6, 1), (3, 6, 4)]
    simulated = Simulated(rows, waiting_policy=policy + form, waiting_budget=0.25)
    assert allowed_waits(simulated).mean() == approx(0.25 * 4)


def test_prediction_error_scatters_the_wait_and_not_the_runtime():
    rows = [(job, 2, 1, 26.5) for job in range(2000)]
    simulated = Simulated(
        rows, waiting_policy="linear_cost_filter_cpu-0.5", time_estimator_error=20
    )
    assert allowed_waits(simulated).mean() == approx(0.5 * 1.5 * 2, rel=0.02)
    assert allowed_waits(simulated).std() == approx(0.2 * 1.5, rel=0.06)
    assert np.subtract(simulated.jobs["finish_h"], simulated.jobs["start_h"]) == approx(2)
    plain = Simulated(rows, waiting_policy="linear_cost-0.5", time_estimator_error=20)
    assert allowed_waits(plain) == approx(1.5)


def test_an_abandoned_sweep_stops_its_running_case(monkeypatch):
    sweep = sweep_of(None, total_jobs=100, warmup_jobs=0, cluster_size=[1, 2])
    advance, is_running, ends = simulation.advance, threading.Event(), []

    def endless_on_two_nodes(state, steps):
        if len(state.nodes) == 1:
            return advance(state, steps)
        is_running.set()
        return True

    def run(case, plain=sweep.run):
        try:
            return plain(case)
        except CancelledError:
            ends.append(case)

    monkeypatch.setattr(simulation, "advance", endless_on_two_nodes)
    monkeypatch.setattr(sweep, "run", run)
    outcomes = run_cases(sweep, [0, 1], workers=1)
    next(outcomes)
    assert is_running.wait(30)
    outcomes.close()
    assert ends == [1]
