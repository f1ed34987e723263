"""The decisions of the DAG `size_fleet`: what it runs next, what it gives up, and when it ends."""

import pytest

from cotenant.common.errors import InputError
from cotenant.config.catalogue import Catalogue
from cotenant.planning.fleet_run.next_step import (
    History,
    StudyState,
    TriedRun,
    action_after,
    decide,
    next_studies,
)
from cotenant.planning.fleet_run.params import MAX_FLEET_SERVICES
from cotenant.planning.fleet_run.request import FleetRequest
from cotenant.planning.sizing.layout import CardType, NeededRun
from cotenant.planning.sizing.packed import FleetPlan
from cotenant.study.plan.build import plan_study
from tests.support.made_up_profiles import measured, source_of
from tests.support.probe_sites import catalogue_with

CHAT = {"name": "chat", "model": "smollm2-135m", "rate": 1, "slo_ttft_ms": 500}


def card(mode):
    labels = {"name": mode, "mode": mode, "device": "d", "device_kind": "cpu"}
    return CardType(**labels, shares="any", caps_compute=True, params={"site": "lab"})


def needed(mode, name="mix1", **service):
    return NeededRun(name, mode, {"site": "lab", "services": [CHAT | service]})


def verifying_first_card(cards, given_up):
    return FleetPlan([], [needed(cards[0].mode)], "verify", "predicted")


def decided(plan_on, *tried, modes=("a", "b"), packings=0, why_refused=lambda _: None):
    history = History(tried, packings)
    return next_studies(plan_on, list(map(card, modes)), [], history, why_refused, max_repacks=1)


def modes_to_run(decision):
    return [run.mode for study in decision.studies for run in study.runs]


@pytest.mark.parametrize(
    ("state", "first_try", "later_try"),
    [
        (None, "plan", "plan"),
        (StudyState(), "plan", "plan"),
        (StudyState(is_active=True, was_stopped=True), "wait", "wait"),
        (StudyState(was_stopped=True), "start", "stop"),
        (StudyState(is_in_airflow=False, is_stored=False), "start", "start"),
        (StudyState(is_in_airflow=False, was_stopped=True), "plan", "plan"),
    ],
)
def test_no_study_starts_twice_and_only_clearing_resumes_a_stopped_one(state, first_try, later_try):
    assert (action_after(state, True), action_after(state, False)) == (first_try, later_try)


def test_only_a_verified_plan_ends_without_a_failure():
    verified = decided(lambda *_: FleetPlan([], [], None, "verified"))
    assert (verified.studies, verified.failure) == ((), None)
    impossible = decided(lambda *_: FleetPlan([], [], None, None, "chat misses 500 ms"))
    assert "chat misses 500 ms" in impossible.failure


@pytest.mark.parametrize("failure", ["out of memory", None])
def test_a_mix_that_was_tried_in_vain_costs_its_card_type(failure):
    first, second = (TriedRun(needed(mode, name="mix7"), failure) for mode in "ab")
    going_on = decided(verifying_first_card, first)
    assert (modes_to_run(going_on), going_on.failure) == (["b"], None)
    ended = decided(verifying_first_card, first, second)
    assert not ended.studies
    for text in (" ".join(going_on.notes), ended.failure):
        assert "chat" in text
        assert (failure or "no result") in text


def test_a_failed_profile_is_given_up_and_its_card_type_is_kept():
    small = needed("a", share=0.25)

    def plan_on(cards, given_up):
        if small in given_up:
            return verifying_first_card(cards, given_up)
        return FleetPlan([], [small], "profile", None)

    found = decided(plan_on, TriedRun(small, "too slow"))
    assert (found.studies[0].stage, modes_to_run(found)) == ("verify", ["a"])
    assert "too slow" in found.notes[0]


def test_a_plan_that_insists_on_a_failed_run_of_another_mode_ends():
    whole = needed("exclusive")
    found = decided(lambda *_: FleetPlan([], [whole], "profile", None), TriedRun(whole, "crash"))
    assert "crash" in found.failure


def test_packing_again_is_bounded_and_the_failure_names_the_miss():
    def plan_on(*given):
        return verifying_first_card(*given)._replace(misses=["chat missed 500 ms"])

    assert decided(plan_on, packings=1).studies
    ended = decided(plan_on, packings=2)
    assert not ended.studies
    assert "chat missed 500 ms" in ended.failure


def test_more_runs_than_a_study_takes_are_split():
    runs = [needed("a", name=f"run{rate}", rate=rate) for rate in range(1, 41)]
    studies = decided(lambda *_: FleetPlan([], runs, "profile", None)).studies
    assert [(len(each.runs), each.runs_left) for each in studies] == [(32, 8), (8, 0)]
    assert [run for each in studies for run in each.runs] == runs


def request_for(catalogue=None, **given):
    given = {"site": "example", "services": [CHAT]} | given
    return FleetRequest.parse(catalogue or Catalogue(), given)


def test_with_no_stored_run_one_study_profiles_the_modes_that_can_run(catalogue):
    request = request_for(modes=["cpu_quota", "cpu_partition", "mig"])

    def find_gaps(plan):
        return ["no such plugin"] * (plan.mode.name == "cpu_partition")

    found = decide(catalogue, request, [], History(), find_gaps)
    [study] = found.studies
    plans = plan_study(catalogue, study.conf(rounds=1)).plans
    assert (study.stage, list(plans)) == ("profile", [run.name for run in study.runs])
    assert "cpu_quota" in modes_to_run(found)
    assert not {"cpu_partition", "mig"} & set(modes_to_run(found))
    assert all(any(word in note for note in found.notes) for word in ("mig", "no such plugin"))


@pytest.mark.parametrize(("slowdown_of_mixes", "is_verified"), [(1, True), (1000, False)])
def test_the_loop_profiles_and_then_verifies_or_names_the_service_that_misses(
    catalogue, slowdown_of_mixes, is_verified
):
    services = [CHAT | {"slo_percentile": 90, "share": 0.5, "count": 2}]
    request = request_for(services=services, modes="cpu_quota", price_per_hour=3, max_repacks=0)
    sources, stages = [], []
    while (
        found := decide(catalogue, request, sources, History((), stages.count("verify")))
    ).studies:
        [study] = found.studies
        stages.append(study.stage)
        plan_study(catalogue, study.conf(rounds=1))
        slowdown = slowdown_of_mixes if study.stage == "verify" else 1
        sources.insert(0, source_of(measured(run.mode, run.params, slowdown) for run in study.runs))
    assert stages == ["profile", "verify"]
    if is_verified:
        [fleet] = (each.figures for each in found.outcomes)
        assert (found.failure, fleet["label"], fleet["cost_per_hour"]) == (None, "verified", 3)
    else:
        assert all(words in found.failure for words in ("chat", "500 ms"))


def test_a_demand_may_exceed_one_device_and_is_stored_whole():
    request = request_for(services=[CHAT | {"count": 500, "rate": 9000, "isolation": "crashes"}])
    assert (request.demands[0].count, request.demands[0].isolation) == (500, "crashes")
    assert FleetRequest.from_settings(request.settings) == request


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"services": None}, "services"),
        ({"services": [{"model": "smollm2-135m", "rate": 1}]}, "SLO"),
        ({"services": [CHAT | {"model": None}]}, "model"),
        ({"services": [CHAT] * (MAX_FLEET_SERVICES + 1)}, str(MAX_FLEET_SERVICES)),
        ({"services": "/etc/services.yaml"}, "unknown file of services"),
        ({"site": "example, example-gpu"}, "CPU and GPU"),
        ({"price_per_hour": "1,5"}, "price_per_hour"),
        ({"modes": "cpu_qouta"}, "cpu_quota"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(given, cause):
    with pytest.raises(InputError, match=cause):
        request_for(**given)


def test_a_model_that_the_site_does_not_allow_is_refused(tmp_path):
    catalogue = catalogue_with(tmp_path, allowed_models=["qwen3-4b"])
    with pytest.raises(InputError, match=r"chat.*allow"):
        request_for(catalogue, site="lab")
