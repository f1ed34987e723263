"""The janitor lifts the marks against autoscalers that dead work has left, and no others."""

import json
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from cotenant.cluster.node_autoscalers import KEEP_ANNOTATION, keep_node
from cotenant.orchestration.janitor import Janitor
from cotenant.warehouse.runs import RunRow
from cotenant.warehouse.studies import open_study
from tests.unit.cluster.test_node_autoscalers import LeasedNode


@pytest.fixture
def node():
    return LeasedNode()


def run_janitor(catalogue, engine, node):
    Janitor(catalogue, engine, lambda _: node, lambda _, dag_run: dag_run == "live").run()


def open_run(engine, node, dag_run):
    RunRow(engine, run_id := uuid4()).open_attempt(node.plan("exclusive"), "bench", dag_run, {})
    return run_id


@pytest.mark.parametrize("has_run", [True, False])
@pytest.mark.parametrize("dag_run", ["live", "dead"])
def test_a_studys_marks_go_when_it_dies_even_before_its_first_run(
    catalogue, engine, node, dag_run, has_run
):
    open_study(engine, study_id := uuid4(), dag_run, {"site": node.site.name}, [])
    keep_node(node, node.node_name, str(study_id))
    if has_run:
        keep_node(node, node.node_name, str(open_run(engine, node, "ended")))
    run_janitor(catalogue, engine, node)
    assert node.is_kept if dag_run == "live" else node.annotations == {}


@pytest.mark.parametrize(("age_days", "is_kept"), [(1, True), (8, False)])
def test_another_installations_marks_last_for_a_week(catalogue, engine, node, age_days, is_kept):
    open_run(engine, node, "ended")
    keep_node(node, node.node_name, "theirs")
    since = (datetime.now(UTC) - timedelta(days=age_days)).isoformat()
    note = json.loads(node.annotations[KEEP_ANNOTATION]) | {"holders": {"theirs": since}}
    node.annotations[KEEP_ANNOTATION] = json.dumps(note)
    run_janitor(catalogue, engine, node)
    assert node.is_kept == is_kept
