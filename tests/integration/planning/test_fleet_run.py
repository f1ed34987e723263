"""A run of `size_fleet` in the warehouse: its studies, its stored plan, its end and its readers."""

from types import SimpleNamespace
from uuid import uuid4

import pytest

from cotenant.jobs.interruptions import Ending, Interruptions, was_stopped
from cotenant.jobs.janitor import Janitor
from cotenant.orchestration.dags.janitor import clear_nodes_and_rows
from cotenant.planning.fleet_run.request import FleetRequest
from cotenant.planning.fleet_run.steps import StoredFleet
from cotenant.study.store.studies import open_study
from tests.integration.jobs.test_interruptions import on_a_busy_host
from tests.support.fake_cluster import FakeCluster
from tests.support.report_routes import routes

NAME = "<script>alert({{ 7 * 7 }})</script>"
CHAT = {"name": NAME, "model": "smollm2-135m", "rate": 1, "slo_ttft_ms": 500}


@pytest.fixture
def fleet(engine, catalogue):
    given = {"site": "example", "services": [CHAT], "modes": ["cpu_exclusive", "mig"]}
    fleet = StoredFleet(engine, uuid4())
    fleet.open(catalogue, FleetRequest.parse(catalogue, given), fleet.fleet_id.hex)
    return fleet


@pytest.fixture
def stored(fleet, rows):
    query = "SELECT * FROM results.simulations WHERE simulation_id = %s"
    return lambda: rows(query, fleet.fleet_id)[0]


def plan(fleet, catalogue, clear_number=0):
    return fleet.plan(catalogue, clear_number, lambda _: ())


def events_of_study(fleet):
    return Interruptions(fleet.engine, uuid4(), "compare_modes", fleet.last_study().dag_run_id, 0)


def test_a_study_that_failed_is_named_and_is_tried_again_only_after_a_clearing(
    fleet, catalogue, stored
):
    first = plan(fleet, catalogue)
    assert [each.study for each in fleet.studies()] == list(first.studies)
    assert (stored()["status"], stored()["device_kind"]) == ("running", "cpu")
    assert any("mig" in note for note in stored()["notes"])
    events_of_study(fleet).note("failed", "the node is gone")

    failure = plan(fleet, catalogue).failure
    assert f"{fleet.last_study().dag_run_id} failed: the node is gone" in failure
    assert fleet.close(Ending(failed=failure)) == stored()["failure"] == failure
    assert stored()["stored_cases"] == stored()["planned_cases"] == len(first.outcomes)

    fleet.row.reopen()
    assert plan(fleet, catalogue, clear_number=1).studies == first.studies
    assert len({each.dag_run_id for each in fleet.studies()}) == 2


def test_the_runs_of_a_study_that_was_resumed_count_as_tried(fleet, catalogue):
    plan(fleet, catalogue)
    last = fleet.last_study()
    fleet.record(last.dag_run_id, 1, last.study)
    assert plan(fleet, catalogue, clear_number=1).failure
    assert len(fleet.studies()) == 1


def test_the_janitor_fails_a_dead_fleet_and_stops_its_study(fleet, catalogue, stored):
    plan(fleet, catalogue)
    (events := events_of_study(fleet)).begin()
    study = (events.dag_id, events.dag_run_id)

    def connect(_site):
        return FakeCluster()

    clear_nodes_and_rows(Janitor(catalogue, fleet.engine, connect, lambda *run: run == study))
    assert (stored()["status"], was_stopped(fleet.engine, *study)) == ("failed", True)


def test_its_report_needs_the_right_to_read_its_own_dag(state, fleet, catalogue):
    path = f"/dags/size_fleet/runs/{fleet.fleet_id.hex}"
    with routes(state, "size_fleet") as get:
        assert "Stranded" not in get(path).raise_for_status().text
        plan(fleet, catalogue)
        assert NAME not in get(path).raise_for_status().text
        for each in (path, f"/reports/{fleet.fleet_id}"):
            assert get(each, "compare_modes").status_code == 403
        assert fleet.fleet_id.hex[:8] in get("/").text
        assert fleet.fleet_id.hex[:8] not in get("/", "compare_modes").text


def test_a_run_that_a_busy_host_spoiled_is_tried_once_more(fleet, catalogue, engine):
    [first] = plan(fleet, catalogue).studies
    slot = {"position": 1, "round": 1, "arm": first.runs[0].name}
    slot |= {"dag_id": "bench_cpu_quota", "dag_run_id": "manual"}
    open_study(engine, uuid4(), fleet.last_study().dag_run_id, {"compare_arms": False}, [slot])
    on_a_busy_host(engine, SimpleNamespace(id=uuid4(), ending=Ending()))
    assert plan(fleet, catalogue).studies == [first]
    assert plan(fleet, catalogue).failure
