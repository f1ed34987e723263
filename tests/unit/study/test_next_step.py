"""The next step of a study's task, for a single run and for a search."""

import pytest

from cotenant.study.plan.next_step import (
    RunState,
    Step,
    TenantSearch,
    Turn,
    counts_started,
    next_step_of_run,
    next_step_of_search,
    step_after_failure,
)

SEARCH = TenantSearch(mode="mps", arms={count: f"mps_{count}" for count in (1, 2, 3)})


def turn(used=0, allowed=1, is_next=True):
    return Turn(used, allowed, is_next)


def runs(**states):
    return {n: RunState(f"run-{n}", **states.get(f"of_{n}", {})) for n in SEARCH.arms}


@pytest.mark.parametrize(
    ("this_turn", "state", "action", "cause"),
    [
        (turn(), {}, "start_run", None),
        (turn(is_next=False), {}, "wait_for_turn", None),
        (turn(used=5), {"is_active": True}, "wait_for_run", None),
        (turn(used=5, is_next=False), {"has_succeeded": True}, "finish", None),
        (turn(), {"was_stopped": True, "has_failed": True}, "start_run", None),
        (turn(used=1), {"was_stopped": True}, "fail", "stopped"),
        (turn(used=1), {"has_failed": True}, "start_run", None),
        (turn(used=2), {"has_failed": True}, "fail", "failed"),
        # The task itself has died five times before it could start the run.
        (turn(used=5), {}, "start_run", None),
    ],
)
def test_the_next_step_of_a_single_run_follows_from_its_state(this_turn, state, action, cause):
    step = next_step_of_run(this_turn, RunState("run", **state))
    assert (step.action, step.cause) == (action, cause)


def test_a_failed_run_is_retried_as_often_as_the_study_allows_but_a_stopped_one_never():
    failed = RunState("run", has_failed=True)
    actions = [step_after_failure(turn(used, allowed=2), failed).action for used in range(3)]
    assert actions == ["retry", "retry", "fail"]
    stopped = RunState("run", has_failed=True, was_stopped=True)
    assert step_after_failure(turn(allowed=9), stopped).cause == "stopped"


def test_a_search_bisects_until_it_is_settled():
    verdicts, started = {}, []
    while (step := next_step_of_search(turn(), SEARCH, verdicts, runs(), started)).tenants:
        assert step == Step("start_run", f"run-{step.tenants}", tenants=step.tenants)
        started.append(step.tenants)
        verdicts[step.tenants] = "met" if step.tenants <= 2 else "missed"
    assert (started, step.action) == ([2, 3], "finish")


def test_a_search_waits_for_its_active_run_and_only_at_first_for_its_turn():
    active = runs(of_2={"is_active": True})
    step = next_step_of_search(turn(), SEARCH, {2: "unknown"}, active, [])
    assert step == Step("wait_for_run", "run-2")
    early = turn(is_next=False)
    assert next_step_of_search(early, SEARCH, {}, runs(), []).action == "wait_for_turn"
    assert next_step_of_search(early, SEARCH, {2: "met"}, runs(), [2]).tenants == 3


@pytest.mark.parametrize(("started", "state"), [([2, 2], {}), ([2], {"was_stopped": True})])
def test_a_count_that_is_given_up_leaves_the_search_undecided(started, state):
    states, verdicts = runs(of_2=state), {2: "unknown"}
    assert next_step_of_search(turn(), SEARCH, verdicts, states, started).tenants == 1
    step = next_step_of_search(turn(), SEARCH, verdicts | {1: "met"}, states, [*started, 1])
    assert step == Step("fail", "run-2", "undecided")


def test_the_death_of_a_searchs_task_does_not_forget_the_runs_that_failed():
    states = runs(of_2={"has_failed": True})
    assert counts_started(turn(used=1), states, []) == [2]
    assert counts_started(turn(used=0), states, []) == []
    assert counts_started(turn(used=1), states, [2, 1]) == [2, 1]
