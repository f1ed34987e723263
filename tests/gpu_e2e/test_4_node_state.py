"""A GPU that a run leaves changed fails the run and the janitor, until someone mends it."""

from dataclasses import replace

import pytest

from cotenant.cluster.node_autoscalers import MARKS
from cotenant.cluster.node_facts import PRODUCT_LABEL
from tests.gpu.hardware import DEFAULT_COMPUTE_MODE
from tests.support.gpu_stack import TINY

pytestmark = pytest.mark.long


def janitor_fails_with(stack, text):
    janitor = stack.trigger("janitor")
    return janitor.ending() == "failed" and text in janitor.log("clear_up")


def test_a_dra_driver_that_leaves_exclusive_process_mode_fails_the_run(stack, monkeypatch):
    # Its DaemonSet still shows both gates, so preflight cannot know.
    forgetful = replace(stack.gpu.profile, dra_feature_gates=("MPSSupport",))
    monkeypatch.setattr(stack.gpu.operator, "profile", forgetful)
    first = stack.gpu.uuids[0]
    try:
        run = stack.trigger("bench_dra", **TINY, sharing="mps")
        assert run.ending() == "failed"
        assert f"nvidia-smi -i {first} -c DEFAULT" in run.stored()[0]["failure"]
        assert janitor_fails_with(stack, "-c DEFAULT")
    finally:
        stack.gpu.driver.compute_modes[first] = DEFAULT_COMPUTE_MODE
    assert stack.trigger("janitor").ending() == "success"


def test_the_janitor_finds_a_pending_mig_mode_on_a_node_that_labels_chose(stack):
    labels, *_ = stack.node_state()
    site = {key: value for key, value in stack.site.items() if key != "node"}
    site["node_selector"] = {PRODUCT_LABEL: labels[PRODUCT_LABEL]}
    site["devices"] = [{"name": each["name"], "card": each["card"]} for each in site["devices"]]
    stack.add_connection(
        "cotenant_site_pool",
        "kubernetes",
        {"kube_config_path": str(stack.kubeconfig), "site": site},
    )
    run = stack.trigger("bench_hami", **TINY | {"site": "pool"}, trials=20)
    run.await_task("prepare_node", "success")
    run.await_task("load", "running")
    run.abandon()
    try:
        stack.gpu.driver.pending_mig = True
        assert janitor_fails_with(stack, f"-i {stack.gpu.uuids[1]} -mig 0")
        now, _, (taints, _, annotations) = stack.node_state()
        assert (now, taints, set(MARKS) & set(annotations)) == (labels, None, set())
    finally:
        stack.gpu.driver.pending_mig = None
    assert stack.trigger("janitor").ending() == "success"
