"""Tests the causes and remedies that `discover` and `doctor` give when a site lacks something."""

from dataclasses import replace

import pytest

from cotenant.kube.lease import NodeLease
from tests.gpu import hardware, profiles
from tests.support.platform_site import ADMIN_ACCESS, NAMESPACE

long = pytest.mark.long


def written_by_hand(site, **keys):
    """Return a site as a user might write it without `discover`: it lacks `gpu_access`."""
    devices = [
        {"name": f"gpu{index}", "card": "a100-40gb", "uuid": uuid}
        for index, uuid in enumerate(site.gpu.uuids)
    ]
    known = {"namespace": NAMESPACE, "node": site.node.name, "devices": devices}
    return site.pod_keys | known | {"may_change": ["plugin", "mig_layout"]} | keys


def test_under_the_operators_cdi_a_pinned_mode_works_and_hamis_bare_uuids_are_named(platform):
    with platform(profiles.OPERATOR_HAMI_DEFAULTS) as site:
        content, messages = site.discover(may_change=["plugin"])
        found = site.doctor(content, "--set", "modes=[mps, hami]")
    assert "unresolvable CDI devices management.nvidia.com/gpu=GPU-" in messages
    assert (content["gpu_access"], content["runtime_class"]) == ("cdi", "nvidia")
    assert content["mode_options"]["mig"] == {"strategy": "single"}
    assert found["mode mps"] == "ok: ready"
    assert "54 SMs of gpu0, and was held to 20480 MiB" in found["trial"]
    assert found["mode hami"].startswith("warning: not ready")
    assert "devicePlugin.deviceListStrategy=cdi-annotations" in found["mode hami"]
    assert found["study"].startswith("warning: compare_modes cannot finish with hami.")
    assert found["study"].endswith("--set 'modes=[mps]'")
    assert "is a node of Kubernetes with the GPU Operator (CDI)." in messages


@long
def test_a_site_with_bare_uuids_is_not_ready_under_the_operators_cdi(platform):
    with platform(profiles.OPERATOR) as site:
        found = site.doctor(written_by_hand(site), "--set", "modes=[exclusive, mps, mig]")
    assert "unresolvable CDI devices" in found["GPUs"]
    assert found["mode exclusive"] == "ok: ready"
    for mode in ("mps", "mig"):
        assert "not ready: no pod gets a GPU by its UUID" in found[f"mode {mode}"]
        assert "cotenant discover" in found[f"mode {mode}"]


@long
def test_no_mode_is_ready_where_the_collector_would_get_no_gpu(platform):
    with platform(profiles.BOTTLEROCKET) as site:
        keys = {"runtime_class": None, "tolerations": [{"operator": "Exists"}]}
        found = site.doctor(written_by_hand(site, **keys), "--set", "modes=[exclusive, mps]")
    assert found["GPUs"].startswith("failed")
    assert "cotenant discover" in found["GPUs"]
    assert found["mode exclusive"].startswith("failed: not ready: the collector would get no GPU")


@long
def test_discover_names_the_nri_plugins_list_of_namespaces(platform):
    with platform(replace(profiles.OPERATOR_NRI, nri_namespaces=("gpu-operator",))) as site:
        content, messages = site.discover(expect=1)
    assert content is None
    assert "add cotenant to NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES" in messages


@long
def test_discover_names_the_label_for_admin_access_and_does_not_set_it(platform):
    kind = "resource.k8s.io/v1", "ResourceClaimTemplate", NAMESPACE
    with platform(profiles.OPERATOR_DRA) as site:
        site.cluster.delete_object(*kind, "cotenant-gpus")
        site.core.patch_namespace(NAMESPACE, {"metadata": {"labels": {ADMIN_ACCESS: None}}})
        _, messages = site.discover(expect=1)
        assert f"kubectl label namespace cotenant {ADMIN_ACCESS}=true" in messages
        assert ADMIN_ACCESS not in site.core.read_namespace(NAMESPACE).metadata.labels
        assert site.cluster.objects(*kind, {}) == []


@long
def test_on_openshift_an_account_without_the_scc_is_told_so(platform):
    with platform(profiles.OPENSHIFT) as site:
        content, modes = written_by_hand(site, gpu_access="cdi"), ("--set", "modes=[mps]")
        without_platform = site.doctor(content, *modes)
        with_platform = content | {"platform": "openshift"}
        stale = site.doctor(with_platform, *modes, rights_of={"platform": "kubernetes"})
    assert "set `platform: openshift`" in without_platform["platform"]
    assert "security context constraint" in without_platform["mode mps"]
    assert "may not use securitycontextconstraints" in stale["rights"]


@long
def test_discover_tolerates_a_gpu_taint_but_leaves_any_other_to_the_user(platform):
    with platform(replace(profiles.AKS, taints={"sku": "gpu", "team": "vision"})) as site:
        _, messages = site.discover(expect=1)
    assert "has the taint team" in messages
    assert "[{key: sku, operator: Exists}, {key: team, operator: Exists}]" in messages


@long
def test_discover_does_not_blame_the_gpus_for_a_pod_that_cannot_run_at_all(platform):
    with platform(profiles.HELM) as site:
        broken = {"collector": {"image": site.node.image, "program": "/no/python"}}
        _, messages = site.discover(expect=1, runtimes=broken)
    assert "Not even a pod without a GPU runs" in messages
    assert "/no/python" in messages
    assert "Ruled out" not in messages


@long
def test_a_card_that_is_not_listed_needs_no_facts_by_hand(platform):
    with platform(profiles.HELM) as site:
        card = site.gpu.driver.card = hardware.UNLISTED_CARD
        content, _ = site.discover()
        small = "--set=model=smollm2-135m", "--set=engine=vllm"
        found = site.doctor(content, "--set=modes=[native_pair]", *small)
    assert {(each["memory_mib"], each["sms"]) for each in content["devices"]} == {
        (card.memory_mib, card.sms)
    }
    assert f"got {card.sms} SMs" in found["trial"]


@long
@pytest.mark.parametrize(
    ("fault", "mode", "reason"),
    [
        ("cap_not_enforced", "hami", "memory_cap is violated"),
        ("no_hami_library", "hami", "memory_seen is violated"),
        ("outside_mps", "mps", "sms_seen is violated"),
        ("mps_server_fails", "mps", "MPS refused this client"),
    ],
)
def test_a_mode_whose_trial_tenant_is_not_held_to_its_share_is_not_ready(
    platform, fault, mode, reason
):
    with platform(profiles.OPERATOR_HAMI) as site:
        site.gpu.faults = {fault}
        found = site.doctor(written_by_hand(site, gpu_access="cdi"), "--set", f"modes=[{mode}]")
    assert found[f"mode {mode}"].startswith("failed: not ready")
    assert reason in found[f"mode {mode}"]


@long
def test_no_tenant_is_tried_beside_a_run_or_on_a_busy_gpu(platform):
    with platform(profiles.K3S) as site:
        content, modes = written_by_hand(site), ("--set", "modes=[native_pair]")
        lease = NodeLease(site.cluster, site.node.name, "a-run", "bench_mps")
        lease.try_acquire()
        during = site.doctor(content, *modes)
        _, messages = site.discover(expect=1)
        lease.renew()
        lease.release()
        site.gpu.faults = {"foreign_process"}
        busy = site.doctor(content, *modes)
        assert site.gpu.driver.contexts_created == 0
    assert during["mode native_pair"] == "info: not tried: bench_mps has the node"
    assert "bench_mps has cotenant-local" in messages
    assert busy["mode native_pair"].startswith("info: not tried: 2048 MiB of GPU-")


@long
def test_a_compute_mode_that_admits_one_process_rules_out_only_the_modes_with_several(platform):
    with platform(profiles.K3S) as site:
        uuid, modes = site.gpu.uuids[0], site.gpu.driver.compute_modes
        before = dict(modes)
        modes[uuid] = hardware.EXCLUSIVE_PROCESS
        found = site.doctor(written_by_hand(site), "--set", "modes=[exclusive, native_pair]")
        modes.clear()
        modes.update(before)
    assert found["mode exclusive"] == "ok: ready"
    assert found["mode native_pair"].startswith("warning: not ready: the compute mode of GPU-")
    assert f"nvidia-smi -i {uuid} -c DEFAULT" in found["mode native_pair"]
