"""Probes, their pods and their logs in a real warehouse."""

import hashlib
import json

import pytest

from cotenant.config.catalogue import Catalogue
from cotenant.config.probe_templates import Probe
from cotenant.jobs.janitor import Unfinished
from cotenant.probes.parser import LINES_LOST
from cotenant.probes.store import PodRecord, StoredLog, latest_outcomes
from tests.support.stored_probes import (
    beside,
    close_probe_job,
    custom_log,
    open_probe_job,
    store_probe,
)
from tests.support.stored_run import HIGH, LOW, pair

LOG = custom_log("read 1.5 MiB/s", "it's 100%", "read 3 MiB/s")
VIEWS = ("probes", "probe_pods", "probe_sections", "probe_values", "probe_logs")


@pytest.fixture
def view_rows(rows):
    return lambda view, probe_id: rows(
        f"SELECT * FROM results.{view} t WHERE probe_id = %s ORDER BY t", probe_id
    )


def test_a_value_is_labelled_with_its_node_and_its_job(engine, view_rows):
    owner = open_probe_job(engine)
    stored = store_probe(engine, owner, "custom", {"main-1": LOG}, node="other")
    values = view_rows("probe_values", stored)
    assert [(each["section"], each["value"]) for each in values] == [(1, 1.5), (3, 3.0)]
    labels = {"node": "other", "site": "example", "origin": "measured", "device_kind": "cpu"}
    assert all(labels.items() <= each.items() for each in values)
    assert {(each["job_id"], each["run_id"]) for each in values} == {(owner.id, None)}
    [probe], [log] = view_rows("probes", stored), view_rows("probe_logs", stored)
    assert (probe["status"], probe["cut"], probe["nodes"]) == ("succeeded", False, ["other"])
    assert log["content"] == LOG
    text = json.dumps(probe["manifests"], sort_keys=True, separators=(",", ":"))
    assert hashlib.sha256(text.encode()).hexdigest() == probe["manifests_sha256"]


def test_storing_twice_changes_nothing(engine, view_rows):
    owner, pods = open_probe_job(engine), {"launcher-1": LOG, "worker-1": custom_log()}
    stored = store_probe(engine, owner, "custom", pods)
    before = [view_rows(view, stored) for view in VIEWS]
    store_probe(engine, owner, "custom", pods, node="other")
    assert [view_rows(view, stored) for view in VIEWS] == before


@pytest.mark.parametrize("ending", ["job closed", "job cleared", "run closed"])
def test_what_a_crash_leaves_open_ends_with_its_attempt(engine, view_rows, attempt, ending):
    owner = beside(attempt) if ending == "run closed" else open_probe_job(engine)
    stored = store_probe(engine, owner, "custom", {"main-1": LOG}, close=False)
    assert [(each["status"], each["cut"]) for each in view_rows("probes", stored)] == [
        ("running", None)
    ]
    if ending == "job closed":
        close_probe_job(engine, owner, "the janitor closed it")
    elif ending == "job cleared":
        open_probe_job(engine, job_id=owner.id)
    else:
        attempt.finish({LOW: pair(), HIGH: pair()})
    assert [(each["status"], each["cut"]) for each in view_rows("probes", stored)] == [
        ("failed", True)
    ]
    assert [each["cut"] for each in view_rows("probe_values", stored)] == [True] * 2
    assert "before it was closed" in view_rows("probe_pods", stored)[0]["flags"]["cut"]


def test_the_janitor_looks_at_the_other_nodes_of_an_open_job(engine):
    store_probe(engine, owner := open_probe_job(engine), "custom", {"main-1": LOG}, node="far")
    assert ("example", "far") in Unfinished(engine).sites()
    close_probe_job(engine, owner)
    assert ("example", "far") not in Unfinished(engine).sites()


def test_the_last_attempt_that_ran_a_probe_counts(engine):
    first = open_probe_job(engine)
    store_probe(engine, first, "hwloc", {"main-1": LOG})
    store_probe(engine, first, "fio", {"main-1": custom_log(end="124 timed_out")})
    assert latest_outcomes(engine, first.id)["fio"].failure == "it ran into its time limit"
    store_probe(engine, open_probe_job(engine, job_id=first.id), "fio", {"main-1": LOG})
    assert {each.status for each in latest_outcomes(engine, first.id).values()} == {"succeeded"}


@pytest.mark.parametrize(
    ("log", "cause", "ended_early", "flag"),
    [
        (custom_log("a 1", end=None), "it ran out of memory", False, "memory: the log breaks off"),
        (custom_log("a 1", end="124 timed_out"), None, False, "the time limit ended it"),
        (custom_log("a 1", end="0 stopped", shape="beside"), "it was deleted", True, "deleted: it"),
        (custom_log("a 1", end="0 stopped", shape="beside"), None, False, None),
        (
            custom_log("a 1").replace("COTENANT END", f"{LINES_LOST.decode()}COTENANT END"),
            None,
            False,
            "",
        ),
    ],
    ids=["killed", "time limit", "watcher deleted", "watcher stopped", "rotated"],
)
def test_a_log_resumes_in_another_task_and_a_cut_log_keeps_its_sections(
    engine, view_rows, log, cause, ended_early, flag
):
    owner, middle = open_probe_job(engine), log.index("COTENANT EXIT")
    stored = store_probe(engine, owner, "custom", {"main-1": log[:middle]}, close=False)
    assert view_rows("probe_values", stored) == []
    later = StoredLog(PodRecord(engine, stored, "main-1"), Catalogue().get(Probe, "custom"))
    later.add(log[middle:], "2027-01-15T12:01:00Z 1")
    assert [each["value"] for each in view_rows("probe_values", stored)] == [1]
    assert bool(later.close(cause, ended_early)) == (flag is not None)
    [pod] = view_rows("probe_pods", stored)
    assert (pod["cut"], view_rows("probe_logs", stored)[0]["content"]) == (flag is not None, log)
    assert flag is None or flag in pod["flags"]["cut"]
