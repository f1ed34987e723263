"""Fault trials in the warehouse, and the matrix of modes and faults."""

from uuid import uuid4

import pytest

from cotenant.benchmark.faults.store import FaultRows, TrialResult
from cotenant.benchmark.faults.verdicts import Harm, Neighbour, Proof, Span, judge_trial
from cotenant.common.errors import CotenantError
from cotenant.config.faults import FaultCase
from cotenant.reporting.formats import Format
from cotenant.study.report.content import fault_rows
from cotenant.study.report.terminal import print_faults
from cotenant.warehouse.reading import connect
from tests.support.builders import at, plan
from tests.support.stored_run import HIGH, LOW, StoredAttempt, pair

CASES = [FaultCase("server", "oom", trial) for trial in (1, 2, 3)]


def start(engine, run_id):
    run_plan = plan(faults="oom", victims="server", fault_trials=3)
    attempt = StoredAttempt(engine, run_id, made=run_plan)
    attempt.faults = FaultRows(engine, run_id, attempt.number)
    return attempt


def result(fired=True, canary_lives=True, **harm):
    proof = Proof(fired, "it ended\0")
    neighbours = [
        Neighbour("tenant-1", "victim", "gpu0", Harm(**{"survived": True} | harm), xids=[31]),
        Neighbour("canary", "canary", "gpu1", Harm(canary_lives, slowdown=9)),
    ]
    span = Span(at(0), at(0), at(8))
    return TrialResult(*judge_trial(proof, neighbours), proof, "gpu0", span, None, neighbours)


@pytest.fixture
def attempt(engine):
    return start(engine, uuid4())


def rows_of_run(rows, view, attempt):
    return rows(f"SELECT * FROM results.{view} WHERE run_id = %s", attempt.run_id)


def test_the_matrix_counts_only_trials_that_are_conclusive(attempt, rows):
    results = [
        result(slowdown=2, failed_requests=0),
        result(survived=False, failed_requests=7),
        result(canary_lives=False, slowdown=50, failed_requests=100),
    ]
    for case, each in [*zip(CASES, results, strict=True)] * 2:
        attempt.faults.add(case, each)
    attempt.faults.note_replacement(CASES[1], "tenant-1", 42.5)
    attempt.finish({LOW: pair(), HIGH: pair()})
    [cell] = rows_of_run(rows, "faults", attempt)
    expected = {
        "mode": "cpu_quota",
        "verdict": "fatal",
        "trials": 3,
        "conclusive_trials": 2,
        "survived_trials": 1,
        "isolated_trials": 0,
        "node_fault_trials": 1,
        "failed_requests": 7,
        "worst_slowdown": 2,
        "longest_recovery_s": 42.5,
        "reason": "canary died too, on gpu1",
    }
    assert {name: cell[name] for name in expected} == expected
    assert len(rows_of_run(rows, "fault_neighbours", attempt)) == 6
    assert attempt.row.outcome() == ("succeeded", None)


def test_an_unfired_fault_is_never_isolated_and_a_later_attempt_tries_it_again(
    attempt, engine, rows
):
    attempt.faults.add(CASES[0], result(fired=False))
    assert [each["verdict"] for each in rows_of_run(rows, "faults", attempt)] == ["inconclusive"]
    attempt.faults.add(CASES[1], result())
    attempt.finish({LOW: pair(), HIGH: pair()})
    status, failure = attempt.row.outcome()
    assert status == "failed"
    assert failure.startswith("only 2 of 3 fault trials ran; oom-server-1 is inconclusive")

    again = start(engine, attempt.run_id)
    assert again.faults.settled() == {CASES[1]}
    with pytest.raises(CotenantError, match="Attempt 1 has ended"):
        attempt.faults.add(CASES[2], result())
    for case in (CASES[0], CASES[2]):
        again.faults.add(case, result())
    again.finish({})
    trials = {each["trial"]: each["attempt"] for each in rows_of_run(rows, "fault_trials", attempt)}
    assert (trials, again.row.outcome()) == ({1: 2, 2: 1, 3: 2}, ("succeeded", None))
    failures = {each["attempt"]: each["failure"] for each in rows_of_run(rows, "attempts", attempt)}
    assert failures == {1: failure, 2: None}


def test_the_printed_matrix_has_the_counts_and_says_what_does_not_apply(attempt, analyst, capsys):
    attempt.faults.add(CASES[0], result(slowdown=2.04, longest_stall_ms=588.7))
    attempt.faults.add(CASES[1], result(survived=False))
    attempt.faults.add(FaultCase("server", "trap", 1), TrialResult("not_applicable", "no GPU"))
    with connect(analyst) as connection:
        print_faults(fault_rows(connection, attempt.run_id), Format.TABLE)
    printed = " ".join(capsys.readouterr().out.split())
    assert "oom server cpu_quota fatal 1/2 2.0 589 -" in printed
    assert "trap does not apply to cpu_quota: no GPU." in printed
