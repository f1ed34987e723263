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


def decided(
    plan_on, *tried, modes=("a", "b"), packings=0, mixes_left=0, why_refused=lambda _: None
):
    history = History(tried, packings, mixes_left)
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
        (StudyState(is_in_airflow=False, was_stopped=True), "plan", "stop"),
        (StudyState(is_in_airflow=False, is_stored=False, was_stopped=True), "start", "stop"),
        (StudyState(is_in_airflow=False), "plan", "plan"),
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


def test_a_mix_that_other_work_spoiled_is_run_once_more_and_keeps_its_card_type():
    spoiled = TriedRun(needed("a"), "the machine was busy", was_disturbed=True)
    [study] = decided(verifying_first_card, spoiled, packings=2).studies
    assert (study.runs, study.packing) == ([spoiled.run], 2)
    ended = decided(verifying_first_card, spoiled, spoiled)
    assert (ended.studies, spoiled.failure in ended.failure) == ((), True)
    crashed = TriedRun(spoiled.run, "crash")
    assert modes_to_run(decided(verifying_first_card, spoiled, crashed)) == ["b"]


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


@pytest.mark.parametrize(("is_stable", "sizes"), [(True, [32, 32, 6]), (False, [32, 32])])
def test_max_repacks_bounds_a_plan_whose_mixes_take_several_studies(is_stable, sizes):
    tried, ran, last = [], [], {}

    def plan_on(*_):
        rates = range(len(tried), 70 + (0 if is_stable else len(tried)))
        runs = [needed("a", rate=rate) for rate in rates]
        return FleetPlan([], runs, "verify" if runs else None, "predicted" if runs else "verified")

    while (found := decided(plan_on, *tried, **last)).studies and len(ran) < 9:
        study = found.studies[0]
        tried += [TriedRun(run, None) for run in study.runs]
        ran.append(len(study.runs))
        last = {"packings": study.packing, "mixes_left": study.runs_left}
    assert (ran, found.failure is None) == (sizes, is_stable)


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


def test_a_cluster_without_nvidias_plugin_profiles_a_whole_gpu_by_its_uuid(catalogue):
    services = [CHAT | {"model": "qwen3-4b"}]
    request = request_for(site="example-gpu", modes=["exclusive", "hami"], services=services)

    def find_gaps(plan):
        return ["no such plugin"] * (plan.node.plugin == "nvidia")

    [study] = decide(catalogue, request, [], History(), find_gaps).studies
    assert [(run.mode, run.params["attach"]) for run in study.runs] == [("exclusive", "uuid")]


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


@pytest.mark.parametrize("tokens", [30_000, 100_000])
def test_a_service_that_no_card_can_hold_ends_it_before_the_others_are_profiled(catalogue, tokens):
    huge = CHAT | {"name": "huge", "model": "qwen3-4b", "input_tokens": tokens}
    services = [CHAT | {"model": "qwen3-4b"}, huge]
    request = request_for(site="example-gpu", modes=["hami", "mig"], services=services)
    found = decide(catalogue, request, [], History())
    assert (found.studies, "huge" in found.failure) == ((), True)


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
        ({"services": [CHAT, CHAT | {"name": "typo", "engine": "vlm"}]}, "typo.*vllm"),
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
