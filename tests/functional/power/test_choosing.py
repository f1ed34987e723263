"""Which model wins, and what the gate says."""

from dataclasses import replace

import numpy as np
import pytest

from cotenant.power.logs.fitting import fit_table
from cotenant.power.params import FEATURE_GROUPS, TRAINERS, Gate
from cotenant.power.train import training
from cotenant.power.train.features import feature_groups, role_of
from cotenant.power.train.model import Errors
from cotenant.power.train.training import HeldOut, hold_out, why_inaccurate
from tests.support.power_tables import LAWS, samples_of

TREES = ("gradient_boosting", "xgboost")


def fit(samples, names=TRAINERS):
    outcome = fit_table(samples, None, names, Gate())
    return outcome.chosen and outcome.chosen.trainer, {c.trainer: c for c in outcome.candidates}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.long) for s in range(1, 6))]
)
@pytest.mark.parametrize("law", LAWS)
def test_the_trainer_that_suits_the_data_wins(law, seed):
    best, candidates = fit(samples_of(law, seed))
    assert best in (TREES if law == "trees" else [law])
    assert candidates[best].model.assessment.gate == "passed"


def test_a_model_that_only_remembers_its_workloads_does_not_pass():
    workload_w = np.repeat(np.random.default_rng(1).uniform(95, 105, 30), 6)
    _, candidates = fit(
        samples_of(lambda _: workload_w, noise_w=0.01), ["linear", "knn", "xgboost"]
    )
    assert candidates["xgboost"].model.assessment.training.mae_w < 0.2
    for candidate in candidates.values():
        assessment = candidate.model.assessment
        assert assessment.held_out.mae_w < Gate().max_mae_w
        assert (assessment.gate, "training mean" in assessment.reason) == ("failed", True)


def test_a_meter_that_is_stuck_gives_no_model_that_passes():
    _, candidates = fit(samples_of(lambda _: 70.1, noise_w=0), ["linear", "logistic", "knn"])
    assert {candidate.model.assessment.gate for candidate in candidates.values()} == {"failed"}


def test_a_wild_model_loses_although_its_held_out_error_is_the_lowest():
    def law(c):
        return 50 + 100 * c["sm"] + 4e4 * (c["sm"] - c["dram"]) * (c["sm"] + c["dram"] - 1)

    # Every workload lies near one of two diagonals. A mix of two lies on neither.
    samples = samples_of("linear")
    sm, near = samples.features["sm"], samples.features["dram"] * 1e-3
    columns = samples.features | {"dram": np.where(near > 5e-4, sm, 1 - sm) + near}
    best, candidates = fit(
        replace(samples, features=columns, power_w=law(columns)), ["linear", "polynomial"]
    )
    linear, wild = (candidate.model.assessment for candidate in candidates.values())
    assert wild.held_out.mae_w < linear.held_out.mae_w / 10
    assert (best, wild.gate, wild.extrapolates_wildly) == ("linear", "failed", True)


def test_loads_that_add_up_beyond_all_that_was_measured_are_not_wild():
    samples = samples_of("linear")
    first = samples.features["sm"] > 0.5
    size = 0.9 + samples.features["dram"] / 10
    columns = {"sm": first * size, "dram": ~first * size}
    samples = replace(samples, features=columns, power_w=50 + 100 * size)
    assert fit(samples, ["linear"])[1]["linear"].model.assessment.gate == "passed"


def test_too_few_workloads_are_never_a_pass():
    best, candidates = fit(samples_of("linear", workloads=3), ["linear"])
    assessment = candidates["linear"].model.assessment
    assert (best, assessment.gate, assessment.held_out) == (None, "not_gated", None)


def test_similar_workloads_are_held_out_together_in_any_row_order_and_idle_never():
    samples = samples_of("linear")
    twins = np.char.add(samples.workloads, np.tile(["a", "b"], len(samples) // 2))
    kinds = np.where(samples.workloads == "w0", "idle", "stress")
    samples = replace(samples, workloads=twins, kinds=kinds)
    held = hold_out(samples)
    assert (held.workloads, held.count, set(held.clusters[:6])) == (29, 5, {-1})
    assert (np.ptp(held.clusters.reshape(-1, 6), axis=1) == 0).all()
    order = np.random.default_rng(0).permutation(len(samples))
    assert (hold_out(samples.only(order)).clusters == held.clusters[order]).all()


def test_a_trainer_that_fails_is_recorded_and_stops_no_other(monkeypatch):
    monkeypatch.setitem(training.FIT, "sgd", lambda *_: 1 / 0)
    best, candidates = fit(samples_of("clock_aware"), ["sgd", "clock_aware"])
    assert (best, candidates["sgd"].failure) == (
        "clock_aware",
        "ZeroDivisionError: division by zero",
    )


@pytest.mark.parametrize(
    ("output", "mae_w", "mape_pct", "mean_power_w", "passes"),
    [
        ("AbsPower", 10, 40, 30, True),
        ("AbsPower", 50, 20, 300, True),
        ("AbsPower", 11, 21, 300, False),
        ("AbsPower", 101, 5, 2000, False),
        ("AbsPower", 2, 101, 3, False),
        ("DynPower", 9, 400, 40, True),
        ("DynPower", 30, 400, 300, True),
        ("DynPower", 30, 5, 100, False),
    ],
)
def test_the_gate_limits_the_error_in_watts_or_in_percent(
    output, mae_w, mape_pct, mean_power_w, passes
):
    errors = (Errors(rows=9, mae_w=each, mape_pct=mape_pct) for each in (mae_w, 1000))
    assert (why_inaccurate(HeldOut(*errors, mean_power_w), output, Gate()) is None) == passes


def test_roles_and_groups_follow_from_the_names():
    names = "clocks.current.sm_mhz mem_mhz util_dram memory_utilization_pct shared_mem util_l2"
    roles = "core_clock memory_clock memory_use memory_use core_use core_use"
    assert list(map(role_of, names.split())) == roles.split()
    features = ["cpu_used_cores", "cpu_clock_mhz", "fan"]
    assert feature_groups(features, ["fan"], FEATURE_GROUPS) == {
        "utilization": features[:1],
        "utilization_clocks": features[:2],
        "third_party": ["fan"],
    }
    assert feature_groups(features, ["fan"], ["full", "counters"]) == {"full": features[:2]}
