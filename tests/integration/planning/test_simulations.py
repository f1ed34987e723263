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
from cotenant.planning import steps as sweep_batches
from cotenant.planning.params import examples_folder
from cotenant.planning.steps import Batch, deal, run_batch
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
def of(rows):
    def read(view, simulation_id, order="2"):
        query = f"SELECT * FROM results.{view} WHERE simulation_id = %s ORDER BY {order}"
        return rows(query, simulation_id)

    return read


def assert_holds(stored, computed):
    """Every column of the view is one that the simulator gave, with its value."""
    assert stored
    for row, own in zip(stored, computed, strict=True):
        figures = {IN_HOURS.get(k, k): v for k, v in row.items() if k not in LABELS}
        assert (row["origin"], figures) == ("simulated", {name: own[name] for name in figures})


def flat(outcomes):
    return [{**each.settings, **each.figures} for each in outcomes]


def test_a_placement_is_in_its_views_with_its_inputs_and_what_it_rests_on(engine, of):
    run_id = uuid4()
    given = PLACE | {"mode": ["ideal", "cpu_quota"]}
    made = simulated("placement_sweep", given, run_ids=[run_id], device_kind="cpu")
    saved = save_simulation(engine, made)
    assert_holds(of("placements", saved), flat(made.outcomes))
    points = [{**each.settings, **point} for each in made.outcomes for point in each.curve]
    assert_holds(of("placement_curves", saved, "case_number, arrived_pct"), points)
    labels = {(row["mode"], row["device_kind"]) for row in of("placements", saved)}
    assert labels == {("ideal", "gpu"), ("cpu_quota", "cpu")}
    [own] = of("simulations", saved)
    assert (own["status"], own["stored_cases"], own["run_ids"]) == ("succeeded", 8, [run_id])
    assert own["behaviours"][0]["sharings"][0]["slowdown"] == 1.5
    sizes = {row["param"]: row["size_bytes"] for row in of("simulation_inputs", saved)}
    assert sizes == {k: (examples_folder() / f"{k}.csv").stat().st_size for k in ("nodes", "pods")}


def test_saving_twice_changes_nothing_and_no_measured_view_gains_a_row(engine, rows, of):
    def everything():
        return {view: rows(f"SELECT t::text FROM results.{view} t") for view in view_definitions()}

    made = simulated("burst_sweep", BURST)
    saved, before = save_simulation(engine, made), everything()
    assert_holds(of("bursts", saved), flat(made.outcomes))
    assert (save_simulation(engine, made), everything()) == (saved, before)
    for view in (view for view, found in before.items() if found):
        assert rows(f"SELECT DISTINCT origin FROM results.{view}") == [{"origin": "simulated"}]


def test_a_fleet_that_the_command_saves_is_what_it_printed(cotenant, rows):
    code, printed, said = cotenant(
        "plan", "size", *NVIDIA, "--price-per-hour", "2", "--save", "--format", "json"
    )
    assert code == 0, said
    stored = rows("SELECT * FROM results.fleet_sizes ORDER BY case_number")
    assert str(stored[0]["simulation_id"]) in said
    assert_holds(stored, json.loads(printed))


def test_a_placement_on_a_cluster_stores_what_is_stranded_there(engine, of):
    made = simulated("placement_sweep", PLACE | {"cluster": "examples/cluster.json"})
    saved, answer = save_simulation(engine, made), made.stranded
    assert_holds(of("stranded_clusters", saved), [answer["summary"] | {"answer": answer}])
    for view, key in (("causes", "cause"), ("nodes", "node")):
        own = sorted(answer[view], key=lambda row: row[key])
        assert_holds(of(f"stranded_{view}", saved, f'{key} COLLATE "C"'), own)


def test_no_odd_value_breaks_a_view(engine, of):
    made = simulated("burst_sweep", BURST)
    odd = Outcome({"jobs_file": "a\0\udcff'; --"}, {"avg_wait": math.nan, "avg_jct": math.inf})
    [row] = of("bursts", save_simulation(engine, replace(made, outcomes=[odd])))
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


def test_batches_give_the_in_process_results_from_the_stored_input_alone(engine, of):
    given = PLACE | {"mode": ["hami", "ideal"]}
    key, row, _ = opened(engine, "placement_sweep", given)
    first, *others = deal(8, 3, workers=2)
    run_batch(row, first)
    assert (row.close(), kept_files(engine, key)) == ("only 3 of 8 cases were stored", 2)
    for batch in others:
        run_batch(row, batch)
    assert of("simulations", key)[0]["status"] == "running"
    assert (row.close(), kept_files(engine, key)) == (None, 0)
    run_batch(row, first)
    assert of("simulations", key)[0]["status"] == "succeeded"
    assert_holds(of("placements", key), flat(simulated("placement_sweep", given).outcomes))


def test_a_batch_that_broke_off_runs_only_what_is_missing(engine, of, monkeypatch):
    key, row, sweep = opened(engine, "burst_sweep", BURST)
    ran, run, breaks_at = [], sweep.run, {4}

    def run_or_break(case):
        ran.append(case)
        if case in breaks_at:
            raise MemoryError
        return run(case)

    monkeypatch.setattr(sweep, "run", run_or_break)
    monkeypatch.setattr(sweep_batches, "sweep_of", lambda _: sweep)
    with pytest.raises(MemoryError):
        run_batch(row, Batch(0, 1, 6, workers=1))
    ran.clear()
    breaks_at.clear()
    run_batch(row, Batch(0, 1, 6, workers=1))
    assert ran == [4, 5]
    stored = of("simulation_cases", key)
    assert [untimed(each["figures"]) for each in stored] == [
        untimed(run(case).figures) for case in range(6)
    ]
    again = {k: stored[0][k] for k in ("case_number", "device_kind", "settings", "curve")}
    row.add_cases([again | {"kind": "burst", "figures": {}}])
    assert of("simulation_cases", key) == stored


def test_a_grid_that_has_changed_since_it_was_planned_is_not_mixed_in(engine):
    _, row, _ = opened(engine, "burst_sweep", BURST)
    with pytest.raises(CotenantError, match="Another version"):
        run_batch(row, Batch(0, 1, 7, workers=1))


def test_the_janitor_closes_only_a_simulation_whose_dag_run_has_ended(engine, catalogue, of):
    dead, live = (opened(engine, "burst_sweep", BURST, name)[0] for name in ("dead", "live"))
    clear_nodes_and_rows(
        Janitor(catalogue, engine, None, lambda *run: run == ("burst_sweep", "live"))
    )
    assert [of("simulations", key)[0]["status"] for key in (dead, live)] == ["failed", "running"]
