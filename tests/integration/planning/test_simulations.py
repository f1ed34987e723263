"""Simulations in the warehouse: saved whole, or batch by batch."""

import json
import math
from dataclasses import replace
from uuid import uuid4

import pytest
from sqlalchemy import text

from cotenant.common.errors import CotenantError
from cotenant.jobs.janitor import Janitor
from cotenant.orchestration.dags.janitor import clear_nodes_and_rows
from cotenant.planning import steps
from cotenant.planning.params import examples_folder
from cotenant.planning.steps import Batch, partition_cases, run_batch
from cotenant.planning.store.simulations import SimulationRow, save_simulation
from cotenant.planning.sweep import Outcome
from cotenant.warehouse.schema import view_definitions
from tests.support.made_up_simulations import BURST, PLACE, planned, simulated, untimed

LABELS = ("simulation_id", "case_number", "origin", "device_kind")
# The view has units in its names.
IN_HOURS = {"avg_wait_h": "avg_wait", "p90_wait_h": "90_wait", "p99_wait_h": "99_wait_uncapped"}
IN_HOURS |= {"avg_jct_h": "avg_jct", "p90_jct_h": "90_jct", "p99_jct_h": "99_jct"}
NVIDIA = ["--table", "nvidia-rtx-pro-6000", "--demand", examples_folder() / "demand.csv"]


@pytest.fixture
def view_rows(rows):
    def read(view, simulation_id, order="2"):
        query = f"SELECT * FROM results.{view} WHERE simulation_id = %s ORDER BY {order}"
        return rows(query, simulation_id)

    return read


def assert_holds(stored, computed):
    """Assert that every column of a view has the value that the simulator computed."""
    assert stored
    for row, expected in zip(stored, computed, strict=True):
        figures = {IN_HOURS.get(k, k): v for k, v in row.items() if k not in LABELS}
        assert (row["origin"], figures) == ("simulated", {name: expected[name] for name in figures})


def flat(outcomes):
    return [{**outcome.settings, **outcome.figures} for outcome in outcomes]


def test_a_placement_is_in_its_views_with_its_inputs_and_measured_runs(engine, view_rows):
    run_id = uuid4()
    given = PLACE | {"mode": ["ideal", "cpu_quota"]}
    simulation = simulated("placement_sweep", given, run_ids=[run_id], device_kind="cpu")
    saved = save_simulation(engine, simulation)
    assert_holds(view_rows("placements", saved), flat(simulation.outcomes))
    points = [
        {**outcome.settings, **point} for outcome in simulation.outcomes for point in outcome.curve
    ]
    assert_holds(view_rows("placement_curves", saved, "case_number, arrived_pct"), points)
    labels = {(row["mode"], row["device_kind"]) for row in view_rows("placements", saved)}
    assert labels == {("ideal", "gpu"), ("cpu_quota", "cpu")}
    [header] = view_rows("simulations", saved)
    assert (header["status"], header["stored_cases"], header["run_ids"]) == (
        "succeeded",
        8,
        [run_id],
    )
    assert header["behaviours"][0]["sharings"][0]["slowdown"] == 1.5
    sizes = {row["param"]: row["size_bytes"] for row in view_rows("simulation_inputs", saved)}
    assert sizes == {k: (examples_folder() / f"{k}.csv").stat().st_size for k in ("nodes", "pods")}


def test_saving_twice_changes_nothing_and_no_measured_view_gains_a_row(engine, rows, view_rows):
    def everything():
        return {view: rows(f"SELECT t::text FROM results.{view} t") for view in view_definitions()}

    simulation = simulated("burst_sweep", BURST)
    saved, before = save_simulation(engine, simulation), everything()
    assert_holds(view_rows("bursts", saved), flat(simulation.outcomes))
    assert (save_simulation(engine, simulation), everything()) == (saved, before)
    for view in (view for view, found in before.items() if found):
        assert rows(f"SELECT DISTINCT origin FROM results.{view}") == [{"origin": "simulated"}]


def test_a_fleet_that_the_command_saves_is_what_it_printed(cotenant, rows):
    code, printed, errors = cotenant(
        "plan", "size", *NVIDIA, "--price-per-hour", "2", "--save", "--format", "json"
    )
    assert code == 0, errors
    stored = rows("SELECT * FROM results.fleet_sizes ORDER BY case_number")
    assert str(stored[0]["simulation_id"]) in errors
    assert_holds(stored, json.loads(printed))


def test_a_placement_on_a_cluster_stores_what_is_stranded_there(engine, view_rows):
    simulation = simulated("placement_sweep", PLACE | {"cluster": "examples/cluster.json"})
    saved, answer = save_simulation(engine, simulation), simulation.stranded
    assert_holds(view_rows("stranded_clusters", saved), [answer["summary"] | {"answer": answer}])
    for view, key in (("causes", "cause"), ("nodes", "node")):
        expected = sorted(answer[view], key=lambda row: row[key])
        assert_holds(view_rows(f"stranded_{view}", saved, f'{key} COLLATE "C"'), expected)


def test_values_that_json_cannot_hold_break_no_view(engine, view_rows):
    simulation = simulated("burst_sweep", BURST)
    unstorable = Outcome(
        {"jobs_file": "a\0\udcff'; --"}, {"avg_wait": math.nan, "avg_jct": math.inf}
    )
    [row] = view_rows("bursts", save_simulation(engine, replace(simulation, outcomes=[unstorable])))
    assert (row["jobs_file"], row["avg_wait_h"], row["avg_jct_h"]) == ("a??'; --", None, None)


def opened(engine, dag_id, given, dag_run_id="manual"):
    simulation, sweep = planned(dag_id, given)
    row = SimulationRow(engine, key := uuid4())
    row.open(simulation, len(sweep.cases), dag_id, dag_run_id)
    return key, row, sweep


def kept_files(engine, key):
    query = "SELECT count(content) FROM store.simulation_inputs WHERE simulation_id = :key"
    with engine.connect() as connection:
        return connection.scalar(text(query), {"key": key})


def test_batches_give_the_in_process_results_from_the_stored_input_alone(engine, view_rows):
    given = PLACE | {"mode": ["hami", "ideal"]}
    key, row, _ = opened(engine, "placement_sweep", given)
    first, *others = partition_cases(8, 3, workers=2)
    run_batch(row, first)
    assert ("3 of 8" in row.close(), kept_files(engine, key)) == (True, 2)
    for batch in others:
        run_batch(row, batch)
    assert view_rows("simulations", key)[0]["status"] == "running"
    assert (row.close(), kept_files(engine, key)) == (None, 0)
    run_batch(row, first)
    assert view_rows("simulations", key)[0]["status"] == "succeeded"
    assert_holds(view_rows("placements", key), flat(simulated("placement_sweep", given).outcomes))


def test_a_retried_batch_runs_only_the_missing_cases(engine, view_rows, monkeypatch):
    key, row, sweep = opened(engine, "burst_sweep", BURST)
    ran, run, breaks_at = [], sweep.run, {4}

    def run_or_break(case):
        ran.append(case)
        if case in breaks_at:
            raise MemoryError
        return run(case)

    monkeypatch.setattr(sweep, "run", run_or_break)
    monkeypatch.setattr(steps, "sweep_of", lambda _: sweep)
    with pytest.raises(MemoryError):
        run_batch(row, Batch(0, 1, 6, workers=1))
    ran.clear()
    breaks_at.clear()
    run_batch(row, Batch(0, 1, 6, workers=1))
    assert ran == [4, 5]
    stored = view_rows("simulation_cases", key)
    assert [untimed(each["figures"]) for each in stored] == [
        untimed(run(case).figures) for case in range(6)
    ]
    again = {k: stored[0][k] for k in ("case_number", "device_kind", "settings", "curve")}
    row.add_cases([again | {"kind": "burst", "figures": {}}])
    assert view_rows("simulation_cases", key) == stored


def test_a_grid_that_has_changed_since_it_was_planned_is_not_mixed_in(engine):
    _, row, _ = opened(engine, "burst_sweep", BURST)
    with pytest.raises(CotenantError, match="Another version"):
        run_batch(row, Batch(0, 1, 7, workers=1))


def test_the_janitor_closes_only_a_simulation_whose_dag_run_has_ended(engine, catalogue, view_rows):
    dead, live = (opened(engine, "burst_sweep", BURST, name)[0] for name in ("dead", "live"))
    clear_nodes_and_rows(
        Janitor(catalogue, engine, None, lambda *run: run == ("burst_sweep", "live"))
    )
    assert [view_rows("simulations", key)[0]["status"] for key in (dead, live)] == [
        "failed",
        "running",
    ]
