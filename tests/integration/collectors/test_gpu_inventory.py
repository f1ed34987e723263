"""The inventory program on the stand-in driver, and the site's devices that follow from it."""

import subprocess
import sys
from dataclasses import replace

import pytest

from cotenant.common.errors import CotenantError
from cotenant.config.devices import (
    INVENTORY_PREFIX,
    Device,
    device_entry,
    inventory_program,
    known_cards,
    parse_inventory,
)
from tests.gpu import hardware, nvml_stub
from tests.gpu.driver import Driver
from tests.gpu.hardware import A100, UNLISTED_CARD, UNLISTED_MIG_CARD, Grant, gpu_uuid
from tests.gpu.nvml_stub import Gpu, MigInstance, NvmlStub, Process

UUID = gpu_uuid(0)
NEW_ARCHITECTURE = {"product": "NVIDIA Next", "compute_capability": "99.0"}


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    return NvmlStub(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def read(stub):
    def run(*gpus, env=stub.env):
        stub.write(gpus)
        command = [sys.executable, "-I", "-S", "-c", inventory_program()]
        return parse_inventory(subprocess.check_output(command, env=env, text=True))

    return run


def device_of(inventory):
    return Device.parse(device_entry(inventory.gpus[0]), "the device")


def under_mig(card, **state):
    instances = [MigInstance("MIG-a", 42, 20096, [Process(7, 900)]), MigInstance("MIG-b", 14, 4864)]
    return Gpu.of_card(UUID, card, mig_instances=instances, **state)


def test_the_versions_and_the_state_of_each_gpu_are_read(read):
    processes = [Process(5, 300, graphics=True), Process(6, None), Process(6, 700, mps=True)]
    first = Gpu(UUID, driver_version="590.48.01", cuda_version="13.1", minor=3, mig_pending=True)
    second = Gpu.of_card(
        gpu_uuid(1), UNLISTED_CARD, compute_mode=3, processes=processes, display_active=True
    )
    found = read(first, replace(second, utilization_pct=40, virtualization_mode=1))
    assert (found.error, found.driver, found.cuda) == (None, "590.48.01", "13.1")
    a100, other = found.gpus
    assert (a100.minor, a100.sms, a100.compute_mode) == (3, 108, "default")
    assert a100.is_passed_through is False
    assert (a100.mig_mode, a100.pending_mig_mode, a100.mig_profiles) == (
        "disabled",
        "enabled",
        None,
    )
    assert other.model_dump() == {
        "index": 1,
        "minor": 1,
        "uuid": gpu_uuid(1),
        "product": UNLISTED_CARD.product,
        "compute_capability": "8.9",
        "memory_mib": 16376,
        "memory_used_mib": 1000,
        "sms": 76,
        "compute_mode": "exclusive_process",
        "display_active": True,
        "utilization_pct": 40,
        "is_passed_through": True,
        "mig_mode": "unsupported",
        "pending_mig_mode": "unsupported",
        "mig_profiles": [],
        "mig_instances": [],
        "processes": [
            {"pid": 5, "kind": "graphics", "memory_mib": 300},
            {"pid": 6, "kind": "mps", "memory_mib": 700},
        ],
    }


def test_under_mig_the_whole_gpus_sms_its_profiles_and_its_instances_are_read(read):
    [gpu] = read(under_mig(A100, mig_monitor=True)).gpus
    assert (gpu.sms, gpu.memory_mib, gpu.utilization_pct) == (108, 40960, None)
    profiles = {each.name: (each.per_gpu, each.sms, each.memory_mib) for each in gpu.mig_profiles}
    assert profiles == hardware.MIG_PROFILES
    instances = [(each.uuid, each.profile, each.sms, each.memory_mib) for each in gpu.mig_instances]
    assert instances == [("MIG-a", "3g.20gb", 42, 20096), ("MIG-b", "1g.5gb", 14, 4864)]
    assert [each.pid for each in gpu.mig_instances[0].processes] == [7]


def test_what_needs_a_privilege_is_null_and_never_zero_or_empty(read):
    [gpu] = read(under_mig(A100)).gpus
    assert (gpu.memory_mib, gpu.memory_used_mib, gpu.processes) == (None, None, None)


def test_a_lost_gpu_is_named_and_the_others_are_still_listed(read):
    found = read(Gpu(UUID, failing={"nvmlDevice": nvml_stub.GPU_IS_LOST}), Gpu(gpu_uuid(1)))
    assert (found.error, [gpu.index for gpu in found.gpus]) == ("GPU 0 does not answer", [1])


def test_a_driver_that_does_not_work_is_explained(read):
    found = read(Gpu(UUID, failing={"nvmlInit": 18}))
    assert (found.gpus, found.driver) == ([], None)
    assert "different versions" in found.error


def test_cuda_gives_the_sms_of_a_new_architecture_without_a_context(read, stub, tmp_path):
    with Driver(tmp_path / "driver", lambda _: Grant(uuids=(UUID,))) as driver:
        env = stub.env | {"LD_LIBRARY_PATH": f"{driver.folder}/lib:{stub.env['LD_LIBRARY_PATH']}"}
        found = read(Gpu(UUID, sms=1, **NEW_ARCHITECTURE), env=env)
    assert (device_of(found).sms, driver.contexts_created) == (hardware.SMS, 0)


def test_a_listed_card_is_named_and_what_was_read_overrides_its_entry(read):
    assert device_entry(read(Gpu(UUID)).gpus[0]) == {
        "name": "gpu0",
        "uuid": UUID,
        "card": "a100-40gb",
    }
    device = device_of(read(Gpu(UUID, memory_mib=40536)))
    assert (device.card, device.memory_mib, len(device.mig_profiles)) == ("a100-40gb", 40536, 6)


def test_a_listed_card_needs_no_privilege_under_mig(read):
    device = device_of(read(under_mig(A100)))
    assert (device.memory_mib, device.sms) == (40960, 108)


def test_an_unlisted_card_needs_no_written_facts(read):
    device = device_of(read(Gpu.of_card(UUID, UNLISTED_CARD)))
    assert (device.card, device.memory_mib, device.sms, device.mig_profiles) == (
        None,
        16376,
        76,
        [],
    )


def test_an_unlisted_card_in_mig_mode_gets_the_profiles_that_were_read(read):
    profiles = {
        "1g.12gb": hardware.MigProfile(7, 8, 11904),
        "1g.12gb+me": hardware.MigProfile(1, 8, 11904),
        "7g.96gb": hardware.MigProfile(1, 78, 96768),
    }
    facts = {"product": "NVIDIA Other", "compute_capability": "9.0", "memory_mib": 97871}
    gpu = Gpu(UUID, mig_profiles=profiles, mig_enabled=True, mig_monitor=True, **facts)
    device = device_of(read(gpu))
    assert (device.sms, [each.name for each in device.mig_profiles]) == (78, ["1g.12gb", "7g.96gb"])


def test_a_driver_that_lists_profiles_with_mig_off_needs_no_entry_for_them(read):
    profiles = {"1g.16gb": hardware.MigProfile(2, 38, 7936)}
    gpu = Gpu.of_card(UUID, UNLISTED_CARD, mig_profiles=profiles, lists_profiles_with_mig_off=True)
    device = device_of(read(gpu))
    assert device.sms == 76
    assert [(each.name, each.per_gpu) for each in device.mig_profiles] == [("1g.16gb", 2)]


def test_with_mig_off_profiles_come_only_from_a_card_of_the_same_chip_and_memory(read):
    same = device_of(read(Gpu.of_card(UUID, UNLISTED_MIG_CARD)))
    listed = known_cards()["a100-40gb"]["mig_profiles"]
    assert [each.model_dump() for each in same.mig_profiles] == listed
    larger = device_of(read(Gpu.of_card(UUID, UNLISTED_MIG_CARD, memory_mib=49152)))
    assert larger.mig_profiles == []


def test_an_unlisted_card_that_hides_its_memory_is_refused_with_the_remedy(read):
    with pytest.raises(CotenantError, match=r"`memory_mib` of NVIDIA Stand-in 40GB.*SYS_ADMIN"):
        device_of(read(under_mig(UNLISTED_MIG_CARD)))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("", "it is empty"),
        ("python3: not found", "python3: not found"),
        (INVENTORY_PREFIX + '{"error": null, "dri', "cut off"),
        (INVENTORY_PREFIX + '{"gpus": 3}', "gpus"),
    ],
)
def test_output_without_a_whole_inventory_is_refused(output, message):
    with pytest.raises(CotenantError, match=message):
        parse_inventory(output)
