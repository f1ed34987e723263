"""A run takes a node and restores it afterwards, tested against a simulated GPU Operator."""

import json
import re
from copy import deepcopy
from dataclasses import replace

import pytest

from cotenant.common.errors import CotenantError
from cotenant.config.devices import Device
from cotenant.kube.node.facts import (
    MIG_LABEL,
    MIG_STATE_LABEL,
    PLUGIN_CONFIG_LABEL,
    RESTORE_ANNOTATION,
    SHARING_LABEL,
    NodeFacts,
)
from cotenant.kube.node.hold import NodeHold, unfit_gpus_at_rest
from cotenant.kube.node.switch import SwitchError
from tests.gpu.daemon_sets import DEPLOY
from tests.gpu.hami_scheduler import HANDSHAKE, HamiScheduler
from tests.gpu.hardware import DEFAULT_COMPUTE_MODE, EXCLUSIVE_PROCESS
from tests.gpu.profiles import EVERY_STACK, HELM, OPERATOR, OPERATOR_HAMI
from tests.support import simulated_node
from tests.support.simulated_node import SimulatedNode

GPU = "nvidia.com/gpu"
NVIDIA_POD, HAMI_POD = "nvidia-device-plugin-daemonset", "hami-device-plugin"
HALVES = "all-3g.20gb"
BY_PLUGIN = {"attach": "plugin"}
WITH_CONFIGS = replace(OPERATOR, has_plugin_configs=True)
MIG_CONSENT = ["plugin", "mig_layout"]


def assert_restores(node):
    assert node.hold.restore()
    assert node.state() == node.at_rest
    assert not node.hold.restore()


def competing_plugins_overlapped(node):
    return any(
        {HAMI_POD} < {name for name in pods if "device-plugin" in name}
        for pods in node.ran_together
    )


def annotations(node):
    return node.object["metadata"]["annotations"]


def gpu_pod():
    container = {"name": "c", "resources": {"limits": {GPU: "1"}}}
    metadata = {"name": "p", "namespace": "prod"}
    return {"metadata": metadata, "spec": {"containers": [container]}, "status": {}}


@pytest.mark.parametrize(
    ("profile", "mode", "params", "labels", "running"),
    [
        (OPERATOR, "exclusive", {}, {}, {"nvidia"}),
        (OPERATOR, "hami", {}, {DEPLOY: "false", "gpu": "on"}, {"hami"}),
        (OPERATOR, "mps", {}, {}, {"nvidia"}),
        (OPERATOR, "mig", {}, {MIG_LABEL: HALVES}, None),
        (OPERATOR_HAMI, "exclusive", {"attach": "uuid"}, {}, {"hami"}),
        (OPERATOR_HAMI, "hami", {}, {}, {"hami"}),
        (OPERATOR_HAMI, "mps", {}, {}, {"hami"}),
        (OPERATOR_HAMI, "mig", {}, {"gpu": "off", MIG_LABEL: HALVES}, set()),
        (EVERY_STACK, "mig", BY_PLUGIN, {MIG_LABEL: HALVES}, {"nvidia"}),
        (EVERY_STACK, "time_slicing", {}, {PLUGIN_CONFIG_LABEL: "time-slicing-2"}, {"nvidia"}),
        (EVERY_STACK, "mps_plugin", {}, {PLUGIN_CONFIG_LABEL: "mps-2"}, {"nvidia"}),
        (EVERY_STACK, "gpushare", {}, {DEPLOY: "false", "gpushare": "true"}, {"gpushare"}),
        (EVERY_STACK, "volcano", {}, {DEPLOY: "false", "volcano-vgpu": "on"}, {"volcano"}),
        (
            EVERY_STACK,
            "dra",
            {},
            {DEPLOY: "false", "nvidia.com/dra-kubelet-plugin": "true"},
            {"dra"},
        ),
    ],
    ids=lambda value: getattr(value, "name", value if isinstance(value, str) else ""),
)
def test_a_run_changes_only_what_it_needs_and_leaves_the_node_as_it_was(
    profile, mode, params, labels, running
):
    node = SimulatedNode(profile)
    assert node.take(mode, **params) == labels
    assert node.object["spec"] == {
        "taints": [{"key": "cotenant/held", "value": node.site.node, "effect": "NoSchedule"}]
    }
    assert running in (None, set(node.operator.running))
    assert node.driver.mig_profile == ("3g.20gb" if mode == "mig" else None)
    # The taint would keep away whatever had not come back by now.
    assert {"gpu-feature-discovery", "nvidia-mig-manager"} <= set(node.daemon_pods)
    assert (NVIDIA_POD in node.daemon_pods) == (running in (None, {"nvidia"}))
    assert_restores(node)
    assert not competing_plugins_overlapped(node)


def test_hami_installed_as_its_docs_say_needs_no_consent():
    node = SimulatedNode(OPERATOR_HAMI, may_change=[])
    assert node.object["metadata"]["labels"][DEPLOY] == "true"
    assert node.take("hami") == {}


def test_the_old_plugins_count_does_not_pass_for_the_new_ones():
    node = SimulatedNode(WITH_CONFIGS)
    node.settle({PLUGIN_CONFIG_LABEL: "time-slicing-4"})
    assert NodeFacts.of(node.object).resources[GPU] == 8
    node.take("hami")
    assert NodeFacts.of(node.object).resources[GPU] == 20
    assert_restores(node)


def one_label_for_both(daemon_set):
    pod = daemon_set["spec"]["template"]["spec"]
    if "nvdp" in daemon_set["metadata"]["name"]:
        terms = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        for term in terms["nodeSelectorTerms"]:
            term["matchExpressions"].append({"key": "gpu", "operator": "NotIn", "values": ["on"]})


def test_where_one_label_swaps_two_plugins_the_taint_holds_the_new_one_back():
    node = SimulatedNode(replace(HELM, stacks=("hami",)), one_label_for_both)
    assert node.take("hami") == {"gpu": "on"}
    assert set(node.operator.running) == {"hami"}
    assert_restores(node)
    assert not competing_plugins_overlapped(node)


def test_plugins_that_tolerate_every_taint_are_kept_apart_by_their_labels():
    def tolerate_all(daemon_set):
        daemon_set["spec"]["template"]["spec"]["tolerations"] = [{"operator": "Exists"}]

    node = SimulatedNode(OPERATOR, tolerate_all)
    node.take("hami")
    assert_restores(node)
    assert not competing_plugins_overlapped(node)


@pytest.mark.parametrize("later", ["hami", "nvidia"])
@pytest.mark.parametrize(
    ("mode", "plugin"), [("hami", "hami"), ("kai", "nvidia"), ("mig", "nvidia")]
)
def test_where_both_plugins_run_the_one_that_had_the_socket_gets_it_back(later, mode, plugin):
    node = SimulatedNode(OPERATOR)
    node.settle({"gpu": "on"})
    if later == "nvidia":
        node.settle({DEPLOY: "false"})
        node.settle({DEPLOY: "true"})
    assert set(node.operator.running) == {later}
    node.take(mode)
    assert HAMI_POD not in node.daemon_pods or NVIDIA_POD not in node.daemon_pods
    assert mode == "mig" or set(node.operator.running) == {plugin}
    assert_restores(node)


@pytest.mark.parametrize("profile", [OPERATOR, OPERATOR_HAMI], ids=lambda each: each.name)
def test_a_node_that_normally_has_mig_on_serves_hami_and_gets_its_instances_back(profile):
    node = SimulatedNode(profile)
    node.settle({"gpu": None})
    node.settle({MIG_LABEL: "all-1g.5gb"})
    node.settle(profile.labels)
    node.take("hami")
    assert (node.driver.mig_profile, set(node.operator.running)) == (None, {"hami"})
    assert_restores(node)
    assert node.driver.mig_profile == "1g.5gb"


def test_under_the_single_strategy_an_unchanged_count_does_not_end_the_wait_for_the_manager():
    node = SimulatedNode(OPERATOR)
    node.take("mig", **BY_PLUGIN, strategy="single", tenants=1)
    assert NodeFacts.of(node.object).resources == {GPU: 2}
    assert node.operator.running["nvidia"].mig_profile == "7g.40gb"
    assert_restores(node)


def test_another_mig_profile_is_not_taken_for_the_one_that_the_run_needs():
    node = SimulatedNode(OPERATOR)
    node.settle({MIG_LABEL: "all-1g.5gb"})
    assert node.take("mig") == {MIG_LABEL: HALVES}
    assert_restores(node)


def test_a_layout_that_the_manager_lacks_fails_at_once_with_its_log():
    node = SimulatedNode(OPERATOR, mig_layouts={"3g.20gb+3g.20gb": "misspelt"})
    began = node.now
    with pytest.raises(SwitchError, match=r"state is failed.*logs nvidia-mig-manager-\d"):
        node.take("mig")
    assert node.now - began < 10
    assert_restores(node)


def test_a_mig_change_that_never_ends_fails_with_the_nodes_state_and_is_undone():
    node = SimulatedNode(OPERATOR)
    node.driver.faults = {"mig_stuck"}
    with pytest.raises(SwitchError, match=f"in 120 s: {MIG_STATE_LABEL} is pending.*={HALVES}"):
        node.take("mig")
    assert_restores(node)


def test_the_clients_that_a_failed_mig_change_leaves_paused_are_started_again():
    node = SimulatedNode(OPERATOR)
    node.take("mig")
    assert_restores(node)
    node.driver.faults = {"mig_stuck"}
    with pytest.raises(SwitchError, match="is pending"):
        node.take("mig")
    assert_restores(node)


@pytest.mark.parametrize("stop_s", [6, 30])
@pytest.mark.parametrize("first_tick_s", [0, 4, 8, 12])
def test_hamis_scheduler_forgets_the_node_before_nvidias_plugin_returns(
    monkeypatch, first_tick_s, stop_s
):
    node = SimulatedNode(OPERATOR)
    monkeypatch.setattr(simulated_node, "POD_STOP_S", stop_s)
    scheduler = HamiScheduler(node, first_tick_s)
    node.on_step = scheduler.step
    node.take("hami")
    node.settle()
    assert scheduler.has_node
    node.hold.restore()
    node.settle()
    assert not scheduler.has_node
    assert (set(annotations(node)), set(node.operator.running)) == ({HANDSHAKE}, {"nvidia"})


class KilledError(Exception):
    pass


@pytest.mark.parametrize(
    ("profile", "mode"), [(OPERATOR, "hami"), (OPERATOR_HAMI, "mig"), (OPERATOR, "mig")]
)
@pytest.mark.parametrize("after_s", [0.5, 1, 2, 4, 8, 11, 13, 16, 19, 22, 26, 31, 36, 42])
def test_a_run_that_dies_at_any_moment_of_a_switch_or_its_undoing_is_restored(
    profile, mode, after_s
):
    node = SimulatedNode(profile)
    deadline = node.now + after_s

    def kill():
        if node.now >= deadline:
            raise KilledError

    def run():
        node.take(mode)
        node.hold.restore()
        while True:
            node.sleep(0.5)

    node.on_step = kill
    with pytest.raises(KilledError):
        run()
    node.on_step = lambda: None
    node.hold.restore()
    assert node.state() == node.at_rest
    assert not competing_plugins_overlapped(node)


VIRTUAL_MACHINE = replace(OPERATOR, can_reset_gpus=False)
REBOOTING = replace(VIRTUAL_MACHINE, mig_manager_reboots=True)


def test_a_manager_that_reboots_needs_the_sites_separate_consent():
    node = SimulatedNode(REBOOTING)
    with pytest.raises(CotenantError, match=r"WITH_REBOOT.*add reboot to the site's `may_change`"):
        node.take("mig")
    assert (node.patches, node.gaps("hami")) == ([], "")
    node = SimulatedNode(REBOOTING, may_change=[*MIG_CONSENT, "reboot"])
    node.take("mig")
    assert_restores(node)
    assert node.operator.mig_manager.reboots == 2


@pytest.mark.parametrize(
    ("capability", "at_rest", "mode", "is_refused"),
    [
        ("8.0", None, "mig", True),
        ("8.0", "1g.5gb", "mps", True),
        ("8.0", "1g.5gb", "mig", False),
        ("8.0", None, "hami", False),
        ("9.0", None, "mig", False),
    ],
)
def test_a_mig_mode_that_a_virtual_machine_may_not_reset_changes_only_with_consent(
    capability, at_rest, mode, is_refused
):
    node = SimulatedNode(OPERATOR)
    node.settle({MIG_LABEL: f"all-{at_rest or 'disabled'}"})
    node.is_virtual, node.compute_capability = True, capability
    gaps = unfit_gpus_at_rest(
        node.plan(mode), NodeFacts.read(node, node.node_name), node.read_gpus().gpus
    )
    assert bool(gaps) == is_refused
    if is_refused:
        with pytest.raises(CotenantError, match=r"virtual machine.*add reboot"):
            node.take(mode)
        assert not any(MIG_LABEL in each["metadata"].get("labels", {}) for each in node.patches)
    else:
        node.take(mode)
    assert_restores(node)


def test_a_mig_mode_that_is_left_pending_fails_every_restore_until_it_is_repaired():
    node = SimulatedNode(VIRTUAL_MACHINE, may_change=[*MIG_CONSENT, "reboot"])
    with pytest.raises(SwitchError, match="state is failed"):
        node.take("mig")
    for _ in range(2):
        with pytest.raises(SwitchError, match=f"reboot: .*-i {node.driver.uuids[1]} -mig 0`"):
            node.hold.restore()
        assert node.object["spec"] == {}
    node.driver.pending_mig = None
    assert_restores(node)


def test_a_compute_mode_that_a_run_leaves_behind_fails_its_teardown_with_the_command():
    node = SimulatedNode()
    node.take("dra", sharing="mps")
    first = node.driver.uuids[0]
    node.driver.compute_modes[first] = EXCLUSIVE_PROCESS
    with pytest.raises(
        SwitchError, match=f"exclusive_process, and was default.*-i {first} -c DEFAULT"
    ):
        node.hold.restore()
    # The record that stays must not undo what an administrator does in the meantime.
    labels = node.object["metadata"]["labels"]
    labels["nvidia.com/dra-kubelet-plugin"] = "later"
    node.driver.compute_modes[first] = DEFAULT_COMPUTE_MODE
    assert node.hold.restore()
    assert labels.pop("nvidia.com/dra-kubelet-plugin") == "later"
    assert node.state() == node.at_rest


@pytest.mark.parametrize(
    ("mode", "is_refused"),
    [("native_pair", True), ("hami", True), ("mps", False), ("exclusive", False)],
)
def test_exclusive_process_mode_is_refused_where_it_would_shut_a_tenant_out(mode, is_refused):
    node = SimulatedNode(OPERATOR)
    node.driver.compute_modes[node.driver.uuids[0]] = EXCLUSIVE_PROCESS
    node.settle()
    if is_refused:
        with pytest.raises(CotenantError, match=r"exclusive_process.*-c DEFAULT"):
            node.take(mode)
        assert node.operator.history == []
    else:
        node.take(mode)
    assert_restores(node)


def test_the_compute_mode_of_the_plugins_own_mps_goes_with_its_config():
    node = SimulatedNode(WITH_CONFIGS)
    node.settle({PLUGIN_CONFIG_LABEL: "mps-2"})
    assert set(node.driver.compute_modes.values()) == {EXCLUSIVE_PROCESS}
    assert node.take("native_pair") == {PLUGIN_CONFIG_LABEL: None}
    assert_restores(node)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pending_mig": True}, "enabled after its next reset"),
        ({"faults": {"foreign_process"}}, "in use"),
    ],
)
def test_no_label_changes_under_a_pending_mig_mode_or_a_foreign_process(change, message):
    node = SimulatedNode(OPERATOR)
    vars(node.driver).update(change)
    node.settle()
    with pytest.raises(CotenantError, match=message):
        node.take("mig")
    assert_restores(node)
    assert node.operator.history == []


@pytest.mark.parametrize("mode", ["exclusive", "mig"])
def test_a_label_that_has_nothing_to_do_with_gpus_stays_and_fails_nothing(mode):
    node = SimulatedNode(OPERATOR)
    node.take(mode)
    node.settle({"team": "vision"})
    assert node.hold.restore()
    assert node.object["metadata"]["labels"]["team"] == "vision"


@pytest.mark.parametrize("mode", ["exclusive", "mig"])
def test_a_plugin_config_that_others_set_during_a_run_stays_but_fails_the_run(mode):
    node = SimulatedNode(WITH_CONFIGS)
    node.take(mode)
    node.settle({PLUGIN_CONFIG_LABEL: "time-slicing-4"})
    with pytest.raises(SwitchError, match=f"is time-slicing-4 now.*write {PLUGIN_CONFIG_LABEL}-$"):
        node.hold.restore()
    assert node.object["metadata"]["labels"][PLUGIN_CONFIG_LABEL] == "time-slicing-4"
    assert (node.object["spec"], annotations(node), node.driver.mig_profile) == ({}, {}, None)


def test_the_labels_that_a_mig_manager_brings_to_a_node_without_the_operator_go_again():
    node = SimulatedNode(replace(HELM, plugin=None, has_mig_manager=True))
    labels = node.object["metadata"]["labels"]
    labels.pop(DEPLOY, None)
    node.settle()
    node.take("mig")
    assert labels[DEPLOY] == "true"
    assert_restores(node)


def test_a_run_waits_for_the_cuda_program_that_the_operator_runs_after_a_mig_change():
    node, name = SimulatedNode(OPERATOR), "nvidia-operator-validator"
    validator = deepcopy(node.installed["gpu-feature-discovery"])
    label = {"nvidia.com/gpu.deploy.operator-validator": "true"}
    validator["metadata"]["name"] = name
    validator["spec"]["template"]["spec"] |= {
        "nodeSelector": label,
        "initContainers": [{"name": "cuda-validation"}],
        "containers": [{"name": name}],
    }
    node.apply("daemonsets", validator)
    node.settle(label)
    layouts = [None]

    def restart_validator_as_the_manager_does():
        if node.driver.mig_profile != layouts[-1]:
            layouts.append(node.driver.mig_profile)
            node.daemon_pods[name]["metadata"]["deletionTimestamp"] = node.now

    node.on_step = restart_validator_as_the_manager_does
    node.take("mig")
    assert node.daemon_pods[name]["status"]["phase"] == "Running"
    assert_restores(node)
    assert node.daemon_pods[name]["status"]["phase"] == "Running"
    assert layouts == [None, "3g.20gb", None]


def test_a_cpu_site_restores_the_labels_and_leaves_the_gpus_record_to_a_gpu_site():
    node = SimulatedNode(OPERATOR)
    node.take("hami")
    node.driver.compute_modes[node.driver.uuids[0]] = EXCLUSIVE_PROCESS
    cores = Device.parse({"name": "cpu", "kind": "cpu", "cores": [0], "memory_mib": 1024}, "cores")
    cpu_site = node.site.model_copy(update={"devices": [cores]})
    on_cpu = NodeHold(node, cpu_site, node.monotonic, node.sleep)
    assert [on_cpu.restore(), on_cpu.restore()] == [True, False]
    assert (node.object["spec"], set(node.operator.running)) == ({}, {"nvidia"})
    with pytest.raises(SwitchError, match="-c DEFAULT"):
        node.hold.restore()


def test_gpus_that_the_plugin_has_stopped_offering_fail_a_run_that_switched_nothing():
    node = SimulatedNode(OPERATOR)
    node.take("exclusive")
    node.operator.running.clear()
    node.settle()
    with pytest.raises(
        SwitchError, match=f"0 {GPU}, not 2.*-n gpu-operator delete pod {NVIDIA_POD}"
    ):
        node.hold.restore()
    assert (node.object["spec"], annotations(node)) == ({}, {})


def test_a_node_that_does_not_come_back_stays_cordoned_and_a_later_run_finishes_the_job():
    node = SimulatedNode(OPERATOR)
    node.take("hami")
    removed = node.installed.pop(NVIDIA_POD)
    with pytest.raises(SwitchError, match=r"did not recover in 120 s.*kubectl uncordon"):
        node.hold.restore()
    assert node.object["spec"] == {"unschedulable": True}
    node.installed[NVIDIA_POD] = removed
    assert_restores(node)


def test_while_a_run_has_the_node_preflight_judges_it_as_it_will_be_afterwards():
    node = SimulatedNode(OPERATOR, may_change=["plugin"])
    node.take("hami")
    node.site = node.site.model_copy(update={"may_change": []})
    assert node.gaps("kai") == ""
    assert "add plugin to" in node.gaps("hami")


def test_the_labels_that_a_site_may_choose_by_are_known_while_the_node_is_switched():
    node = SimulatedNode(OPERATOR)
    before = dict(node.object["metadata"]["labels"])
    node.take("mig")
    node.settle()
    now = NodeFacts.of(node.object)
    assert now.labels["nvidia.com/gpu.count"] != before["nvidia.com/gpu.count"]
    assert now.at_rest().labels == before


def leave_as_first_release_did(node, labels, resources=None):
    """Switch the node, and write the annotation as the first release did."""
    facts = NodeFacts.of(node.object)
    note = {
        "labels": {key: facts.labels.get(key) for key in labels},
        "signs": {key: facts.labels.get(key) for key in (SHARING_LABEL, MIG_STATE_LABEL)},
        "resources": facts.resources | (resources or {}),
        "registrations": [],
        "cordoned": False,
    }
    before = node.at_rest
    node.settle(labels)
    node.at_rest = before
    annotations(node)[RESTORE_ANNOTATION] = json.dumps(note)
    node.object["spec"]["taints"] = [{"key": "cotenant/held", "effect": "NoSchedule"}]


@pytest.mark.parametrize("may_list", [True, False])
@pytest.mark.parametrize(
    "labels",
    [
        {},
        {DEPLOY: "false", "gpu": "on"},
        {DEPLOY: "false", "gpushare": "true"},
        {MIG_LABEL: HALVES},
    ],
)
def test_what_the_first_release_left_on_a_node_is_restored_even_with_its_rights(labels, may_list):
    node = SimulatedNode()
    leave_as_first_release_did(node, labels, {"aliyun.com/gpu-count": 2})
    node.may_list_daemon_sets = may_list
    assert_restores(node)
    assert not competing_plugins_overlapped(node)


def test_no_old_annotation_reboots_a_node_without_consent():
    node = SimulatedNode(REBOOTING)
    leave_as_first_release_did(node, {MIG_LABEL: HALVES})
    command = re.escape(f"--overwrite {MIG_LABEL}=all-disabled; kubectl taint node")
    with pytest.raises(SwitchError, match=f"Add reboot.*{command}"):
        node.hold.restore()
    node.settle()
    assert node.operator.mig_manager.reboots == 1


def test_an_api_server_that_is_silent_for_a_while_does_not_strand_the_node():
    node = SimulatedNode(OPERATOR)
    until = node.now + 40
    node.on_step = lambda: setattr(node, "silent_until", until)
    node.take("mig")
    assert node.now > until
    assert_restores(node)


def test_an_administrators_cordon_and_taint_outlast_the_run():
    node, theirs = SimulatedNode(), [{"key": GPU, "effect": "NoSchedule"}]
    node.object["spec"]["taints"] = theirs
    node.take("time_slicing")
    node.object["spec"]["unschedulable"] = True
    node.hold.restore()
    assert node.object["spec"] == {"taints": theirs, "unschedulable": True}


def test_nothing_is_touched_under_anothers_gpu_pod_not_even_to_restore():
    node = SimulatedNode(OPERATOR)
    node.other_pods = [gpu_pod()]
    with pytest.raises(CotenantError, match="prod/p"):
        node.take("mig")
    assert node.patches == []
    node.other_pods = []
    node.take("mig")
    node.other_pods = [gpu_pod()]
    with pytest.raises(CotenantError, match="prod/p"):
        node.hold.restore()
    assert node.object["metadata"]["labels"][MIG_LABEL] == HALVES
