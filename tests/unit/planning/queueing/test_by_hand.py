"""Cases small enough to work out on paper."""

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
    done = Simulated([(0, 4, 0.5), (1, 1, 0.5), (1, 1, 0.5), LAST], **ONE_GPU)
    assert done.jobs["finish_h"][:3] == [4, 2, 3]
    assert done.figures["avg_slowdown"] == 1
    assert done.figures["cluster_utilization"] == done.figures["useful_utilization"] == approx(0.3)


def test_speed_changes_as_a_neighbour_comes_and_goes():
    done = Simulated([(0, 4, 0.5), (1, 1, 0.5), LAST], mode="pairs", **ONE_GPU)
    # Together from 1 to 2.5, each does one hour's work. The first then has two hours left.
    assert done.jobs["finish_h"][:2] == approx([4.5, 2.5])
    assert done.figures["avg_slowdown"] == approx((4.5 / 4 + 1.5) / 2)
    assert done.figures["avg_jct"] == approx((4.5 + 1.5 + 0) / 3)
    assert done.figures["cluster_utilization"] == approx(0.5 * (4.5 + 1.5) / 10)
    assert done.figures["useful_utilization"] == approx(0.5 * (4 + 1) / 10)


def test_a_third_tenant_slows_all_three_further():
    done = Simulated([(0, 1, 0.25), (0, 2, 0.25), (0, 3, 0.25), LAST], mode="threes", **ONE_GPU)
    assert done.jobs["finish_h"][:3] == approx([2.5, 2.5 + 1.5, 2.5 + 1.5 + 1])
    assert done.jobs["gpus_held"][:3] == [0.3] * 3


def test_no_gpu_holds_more_tenants_than_were_measured():
    done = Simulated([(0, 2, 0.1)] * 3, mode="pairs", **ONE_GPU)
    assert done.jobs["start_h"] == [0, 0, 3]


def test_overhead_keeps_two_halves_apart():
    assert Simulated([(0, 2, 0.5)] * 2, mode="threes", **ONE_GPU).jobs["start_h"] == [0, 2]


def test_a_capped_share_is_slow_even_alone_and_a_larger_ask_takes_the_whole_gpu():
    done = Simulated([(0, 2, 0.25), (0, 2, 0.5), LAST], mode="slices", **ONE_GPU)
    assert done.jobs["gpus_held"][:2] == [0.5, 1]
    assert done.jobs["finish_h"][:2] == [3, 5]


def test_a_fraction_rents_a_whole_gpu_in_the_cloud_and_is_not_slowed_there():
    done = Simulated(
        [(0, 5, 1), (1, 2, 0.25, 26.5), LAST], mode="pairs", gpus_per_node=1, waiting_policy="zero"
    )
    assert done.figures["total_cloud_cost"] == approx((1 + 26.5 / 53) * 2)
    assert done.jobs["finish_h"][1] == 3
    assert done.figures["system_utilization"] == approx((5 + 2) / 10)
    assert done.figures["avg_slowdown"] is None


def test_backfill_plans_with_a_fractions_worst_slowdown():
    rows = [(0, 4, 0.5), (1, 1, 1), (2, 3, 0.5), (2, 2, 0.5)]
    done = Simulated(rows, mode="pairs", backfill=1, **ONE_GPU)
    # The GPU is reserved from 4 x 1.5. Only the last job is sure to have ended by then.
    assert done.jobs["start_h"] == [0, 6, 7, 2]


def test_a_reservation_keeps_its_cpus():
    rows = [(0, 2, 2, 1), (1, 1, 2, 8), (1.5, 5, 0, 4), (1.5, 0.5, 0, 4)]
    options = {"gpus_per_node": 2, "cpus_per_node": 8, "waiting_policy": "infinite"}
    assert Simulated(rows, backfill=1, **options).jobs["start_h"] == [0, 2, 3, 1.5]


@pytest.mark.parametrize("mode", ["pairs", "slices", "alone"])
def test_a_mode_leaves_whole_gpus_as_they_were(mode):
    options = {"total_jobs": 2000, "arrival_rate": 9, "cluster_size": 8, "backfill": 1}
    ideal, measured = (Simulated(None, mode=each, **options) for each in ("ideal", mode))
    assert measured.figures | {"jobs_per_s": 0} == ideal.figures | {"jobs_per_s": 0}


def test_the_saving_counts_the_trial_that_the_cost_lists_apart():
    rows = [(0, 3, 1), (1, 4, 1), (1.25, 4, 1), (1.25, 0.25, 1), LAST]
    trial = {"long_job_thres": 0.5, "preempt_cloud_ratio": 2, "waiting_policy": "constant-1.5"}
    done = Simulated(rows, gpus_per_node=1, **trial)
    assert done.jobs["start_h"][:4] == [0, 3, 1.25 + 0.5 + 2 * (1.5 - 0.5), 1.25]
    assert done.figures["total_cloud_cost"] == 0.5 + 4 + 0.25
    assert done.figures["uncharged_trial_cost"] == 0.5
    assert done.figures["saving_pct"] == pytest.approx(100 * (1 - 5.25 / 8.25))


def test_a_job_of_no_length_still_pays_for_its_data():
    rows = [(0, 3, 2), (1, 0, 2), LAST]
    done = Simulated(rows, gpus_per_node=2, waiting_policy="zero", data_gravity=0.25)
    assert done.figures["total_cloud_cost"] == 0.5
    assert done.figures["saving_pct"] == 0


def test_what_has_no_basis_is_missing():
    figures = Simulated([(0, 1, 1), (0, 1, 1)]).figures
    assert figures["saving_pct"] is figures["avg_cloud_cost"] is None
    assert figures["cluster_utilization"] is None


def allowed_waits(done):
    return np.array(done.jobs["deadline_h"]) - done.jobs["runtime_h"] - done.jobs["arrival_h"]


@pytest.mark.parametrize("form", ["", "_filter_cpu"])
@pytest.mark.parametrize("policy", ["linear_runtime", "linear_cost", "linear_capacity"])
def test_a_budget_allows_that_share_of_the_mean_runtime(policy, form):
    rows = [(0, 2, 1), (1, 2, 4), (2, 6, 1), (3, 6, 4)]
    done = Simulated(rows, waiting_policy=policy + form, waiting_budget=0.25)
    assert allowed_waits(done).mean() == approx(0.25 * 4)


def test_prediction_error_scatters_the_wait_and_not_the_runtime():
    rows = [(job, 2, 1, 26.5) for job in range(2000)]
    done = Simulated(rows, waiting_policy="linear_cost_filter_cpu-0.5", time_estimator_error=20)
    assert allowed_waits(done).mean() == approx(0.5 * 1.5 * 2, rel=0.02)
    assert allowed_waits(done).std() == approx(0.2 * 1.5, rel=0.06)
    assert np.subtract(done.jobs["finish_h"], done.jobs["start_h"]) == approx(2)
    plain = Simulated(rows, waiting_policy="linear_cost-0.5", time_estimator_error=20)
    assert allowed_waits(plain) == approx(1.5)


def test_a_sweep_that_is_given_up_stops_its_running_case(monkeypatch):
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
