"""Tests of the forms of id that `stop` takes."""

from dataclasses import replace
from types import SimpleNamespace
from uuid import UUID

import pytest

from cotenant.common.errors import InputError
from cotenant.config.identity import fleet_study_id
from cotenant.stack.dag_runs import StartedRun, find_run, top_level_runs

API = SimpleNamespace()
MANUAL = "manual__2026-01-02T03:04:05.678+00:00"
STUDY = StartedRun(None, API, "compare_modes", MANUAL, UUID("abcd1234" + "0" * 24))
STUDY_RUN = StartedRun(
    None, API, "bench_mps", "study_abcd12340000_round1", UUID("abcd9" + "1" * 27)
)
NIGHTLY = [
    StartedRun(None, API, dag_id, "nightly", UUID(digit * 32))
    for dag_id, digit in (("node_probe", "2"), ("burst_sweep", "3"))
]
ACTIVE = [STUDY, STUDY_RUN, *NIGHTLY]
PAGE = "http://127.0.0.1:8080/dags/compare_modes/runs/manual__2026-01-02T03%3A04%3A05.678%2B00%3A00"


@pytest.mark.parametrize(
    ("text", "run"),
    [
        ("abcd1234", STUDY),
        (" ABCD1234 ", STUDY),
        (str(STUDY.warehouse_id), STUDY),
        (MANUAL, STUDY),
        (PAGE, STUDY),
        (f"{PAGE}/tasks/run_mode?view=log", STUDY),
        ("http://127.0.0.1:8080/cotenant/studies/abcd1234/", STUDY),
        (STUDY_RUN.run_id, STUDY_RUN),
        ("http://127.0.0.1:8080/dags/burst_sweep/runs/nightly", NIGHTLY[1]),
        ("abc", None),
        ("", None),
        ("http://[", None),
        ("compare_modes", None),
    ],
)
def test_every_id_that_a_command_prints_names_its_run(text, run):
    assert find_run(ACTIVE, text) == run


@pytest.mark.parametrize("text", ["abcd", "nightly"])
def test_an_id_that_fits_two_runs_stops_neither(text):
    with pytest.raises(InputError, match="may mean any of 2"):
        find_run(ACTIVE, text)


def test_a_studys_runs_are_listed_only_without_their_study():
    assert top_level_runs(ACTIVE) == [STUDY, *NIGHTLY]
    assert top_level_runs([STUDY_RUN]) == [STUDY_RUN]


def test_a_fleets_study_is_listed_only_without_its_fleet():
    fleet = StartedRun(None, API, "size_fleet", MANUAL, UUID("7" * 32))
    study = replace(STUDY, run_id=fleet_study_id(fleet.warehouse_id, 1, "profile"))
    assert top_level_runs([fleet, study, STUDY_RUN]) == [fleet]
    assert top_level_runs([study, STUDY_RUN]) == [study]
