"""The janitor on a GPU node: it lifts dead work's marks against autoscalers, and restores it."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from uuid import uuid4

import pytest

from cotenant.benchmark.store.runs import RunRow
from cotenant.common.errors import CotenantError
from cotenant.config.catalogue import Catalogue
from cotenant.jobs.janitor import Janitor, Unfinished
from cotenant.kube.node.autoscalers import KEEP_ANNOTATION, protect_node
from cotenant.kube.node.facts import PRODUCT_LABEL
from cotenant.kube.node.hold import NodeHold
from cotenant.kube.pods import HOSTNAME_LABEL
from cotenant.orchestration.dags.janitor import clear_nodes_and_rows
from cotenant.study.store.studies import open_study
from tests.gpu.hardware import DEFAULT_COMPUTE_MODE, EXCLUSIVE_PROCESS
from tests.gpu.profiles import OPERATOR
from tests.unit.kube.test_node_autoscalers import LeasedNode


@pytest.fixture
def node():
    return LeasedNode()


def run_janitor(catalogue, engine, node):
    clear_nodes_and_rows(
        Janitor(catalogue, engine, lambda _: node, lambda _, dag_run: dag_run == "live")
    )


def catalogue_by_labels(folder, node, name, selector):
    """Return a catalogue whose one site chooses the node by labels."""
    devices = [{"name": each.name, "card": each.card} for each in node.site.devices]
    site = {"namespace": "cotenant", "node_selector": selector, "devices": devices}
    (folder / "sites").mkdir()
    (folder / "sites" / f"{name}.yaml").write_text(json.dumps(site))
    return Catalogue([folder])


def open_run(engine, node, dag_run):
    RunRow(engine, run_id := uuid4()).open_attempt(node.plan("exclusive"), "bench", dag_run, {})
    return run_id


@pytest.mark.parametrize("has_run", [True, False])
@pytest.mark.parametrize("dag_run", ["live", "dead"])
def test_a_studys_marks_go_when_it_dies_even_before_its_first_run(
    catalogue, engine, node, dag_run, has_run
):
    open_study(engine, study_id := uuid4(), dag_run, {"site": node.site.name}, [])
    protect_node(node, node.node_name, str(study_id))
    if has_run:
        protect_node(node, node.node_name, str(open_run(engine, node, "ended")))
    run_janitor(catalogue, engine, node)
    assert node.is_protected if dag_run == "live" else node.annotations == {}


@pytest.mark.parametrize(("age_days", "is_protected"), [(1, True), (8, False)])
def test_another_installations_marks_last_for_a_week(
    catalogue, engine, node, age_days, is_protected
):
    open_run(engine, node, "ended")
    protect_node(node, node.node_name, "theirs")
    since = (datetime.now(UTC) - timedelta(days=age_days)).isoformat()
    note = json.loads(node.annotations[KEEP_ANNOTATION]) | {"holders": {"theirs": since}}
    node.annotations[KEEP_ANNOTATION] = json.dumps(note)
    run_janitor(catalogue, engine, node)
    assert node.is_protected == is_protected


def test_marks_that_could_not_be_lifted_when_their_study_was_closed_go_in_a_later_round(
    engine, node, tmp_path
):
    catalogue = catalogue_by_labels(tmp_path, node, "never-run", {"pool": "gpus"})
    open_study(engine, study_id := uuid4(), "dead", {"site": "never-run"}, [])
    protect_node(node, node.node_name, str(study_id))
    node.silent_until = node.now
    run_janitor(catalogue, engine, node)
    assert node.is_protected
    assert study_id not in dict(Unfinished(engine).studies())
    node.sleep(1)
    run_janitor(catalogue, engine, node)
    assert node.annotations == {}


@pytest.mark.parametrize("is_mode_changed", [False, True])
def test_a_node_that_was_chosen_by_labels_is_restored_and_compared_by_its_own_record(
    engine, tmp_path, monkeypatch, is_mode_changed
):
    node = LeasedNode(replace(OPERATOR, mig_strategy="single"))
    node.settle({HOSTNAME_LABEL: "ip-10-0-0-7"})
    labels = node.object["metadata"]["labels"]
    selector = {PRODUCT_LABEL: labels[PRODUCT_LABEL]}
    catalogue = catalogue_by_labels(tmp_path, node, node.site.name, selector)

    def read_gpus(cluster, site, attempt):
        if not ({HOSTNAME_LABEL: site.node} | site.node_selector).items() <= labels.items():
            raise CotenantError("its pod is unschedulable")
        return node.read_gpus()

    hold = partial(NodeHold, clock=node.monotonic, sleep=node.sleep, read_gpus=read_gpus)
    monkeypatch.setattr("cotenant.jobs.janitor.NodeHold", hold)
    open_run(engine, node, "ended")
    node.take("mig")
    if is_mode_changed:
        node.driver.compute_modes[node.driver.uuids[1]] = EXCLUSIVE_PROCESS
        with pytest.raises(CotenantError, match=f"-i {node.driver.uuids[1]} -c DEFAULT"):
            run_janitor(catalogue, engine, node)
        node.driver.compute_modes[node.driver.uuids[1]] = DEFAULT_COMPUTE_MODE
    run_janitor(catalogue, engine, node)
    assert node.state() == node.at_rest
