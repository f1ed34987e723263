"""Each assumption comes out as broken on a stand-in that breaks it, and the others do not."""

from dataclasses import replace
from typing import NamedTuple

import pytest

from cotenant.selftest.judging import judge_file
from cotenant.selftest.recorder.sharing import CONFIGURATIONS
from tests.gpu import hardware, mps_control, nvml_stub
from tests.gpu.cuda_process import CudaProcess
from tests.gpu.hardware import RefusedError
from tests.gpu.nvml_stub import GPU_IS_LOST, NOT_SUPPORTED, Process
from tests.integration.selftest.machine import with_status

MODES = tuple(CONFIGURATIONS)
MPS_MODES = MODES[1:]
KERNELS = ("stress.compute", "stress.tensor", "stress.memory", "stress.mixed")


class Case(NamedTuple):
    prepare: object
    stages: tuple[str, ...]
    broken: set[str]
    settings: dict


CASES = []


def breaks(*broken, stages=("copies",), **settings):
    """Register a function that prepares a machine on which exactly `broken` must break."""

    def register(prepare):
        CASES.append(Case(prepare, stages, set(broken), settings))
        return prepare

    return register


def names_of(modes, *checks):
    return [f"{mode}.{check}" for mode in modes for check in checks]


@breaks("card.memory_mib", "card.sms", "card.compute_capability", "card.mig_profiles")
def another_card_under_a_listed_name(machine, patch):
    machine.driver.card = replace(hardware.UNLISTED_CARD, product=hardware.PRODUCT)


@breaks("card.mig_profiles")
def another_mig_profile(machine, patch):
    profiles = hardware.MIG_PROFILES | {"3g.20gb": hardware.MigProfile(2, 46, 20096)}
    machine.driver.card = replace(hardware.A100, mig_profiles=profiles)
    machine.driver.mig_profile = "1g.5gb"


@breaks("inventory.sms", "collector.versions", "collector.readings")
def wrong_readings(machine, patch):
    def distort(gpu):
        gpu.sms, gpu.temperature_c, gpu.cuda_version = 216, 4000, "0.0"

    machine.distort = distort


@breaks("card.idle_memory")
def a_driver_that_counts_its_reserve_as_used(machine, patch):
    machine.distort = lambda gpu: gpu.failing.update(nvmlDeviceGetMemoryInfo_v2=NOT_SUPPORTED)


@breaks("inventory.device", "collector.runs")
def a_gpu_that_is_lost(machine, patch):
    machine.distort = lambda gpu: gpu.failing.update(nvmlDevice=GPU_IS_LOST)


@breaks("inventory.runs", "collector.runs", stage_limit_s=5)
def nvml_hangs(machine, patch):
    pipe = machine.folder / "nvml/state.clocks"  # Nobody writes to it, so reading never ends.
    machine.env[nvml_stub.STATE_VARIABLE] = str(pipe)


@breaks("collector.sample_rate", sample_period_s=0.00001)
def a_rate_that_nvml_cannot_keep(machine, patch):
    pass


@breaks(*names_of(MPS_MODES, "memory_cap"), stages=MPS_MODES)
def cap_not_enforced(machine, patch):
    machine.driver.faults = {"cap_not_enforced"}


@breaks(*names_of(MPS_MODES, "sms_seen"), stages=MPS_MODES)
def core_limit_not_enforced(machine, patch):
    machine.driver.faults = {"core_limit_not_enforced"}


@breaks(
    *names_of(MPS_MODES, "mps_client", "clients", "memory_cap", "sms_seen"),
    *names_of(["mps", "mps_v3"], "terminate_busy"),
    stages=MPS_MODES,
)
def outside_mps(machine, patch):
    machine.driver.faults = {"outside_mps"}


@breaks(*names_of(MPS_MODES, "runs"), stages=MPS_MODES)
def mps_server_fails(machine, patch):
    machine.driver.faults = {"mps_server_fails"}


@breaks("native_pair.runs", *KERNELS, stages=("native_pair", "stress"))
def wrong_results(machine, patch):
    machine.driver.faults = {"wrong_results"}


@breaks(
    "card.sms_per_chunk",
    *names_of(["mps_v3_static"], "own_partition", "sms_seen"),
    stages=MODES[3:],
)
def smaller_chunks(machine, patch):
    patch(mps_control, "SMS_PER_CHUNK", 1)


@breaks(
    *names_of(MODES, "no_hami_library", "memory_seen", "memory_cap", "same_gpu"),
    *names_of(["native_pair"], "no_mps", "sms_seen"),
    *names_of(MPS_MODES, "sms_seen"),
    "tenants.process_memory",
    "tenants.context_memory",
    stages=MODES,
)
def a_sharing_layer_that_nobody_asked_for(machine, patch):
    def distort(gpu):
        tenants = [each for each in machine.driver.processes if each.has_context]
        pids = {machine.driver.node_pid(each.caller) for each in tenants}
        # NVML lists the tenants on both GPUs, as MPS clients of unknown size.
        gpu.processes = [Process(pid, None, mps=True) for pid in sorted(pids)]

    def sms(process):
        is_a_tenants_probe = any(word.endswith("start.json") for word in process.caller.words)
        return 20 if is_a_tenants_probe else hardware.SMS

    machine.grant = replace(machine.grant, hami=True, cap_mib=8000)
    machine.distort = distort
    patch(CudaProcess, "sms", property(sms))


@breaks(
    *names_of(MODES, "no_foreign_process", "same_gpu"),
    *names_of(MPS_MODES, "mps_client"),
    "tenants.process_ids",
    "stress.process_use",
    stages=(*MODES, "stress"),
)
def pids_that_are_not_the_hosts(machine, patch):
    def distort(gpu):
        for process in gpu.processes:
            process.pid += 2**23

    machine.distort = distort


@breaks(
    *names_of(["native_pair", "mps"], "oom", "compute_hog", "memory_hog"),
    "native_pair.kill_busy",
    "mps_v3_static.oom",
    stages=("native_pair", "mps", "mps_v3_static"),
)
def faults_that_do_not_fire(machine, patch):
    allocate = CudaProcess.cu_allocate

    def never_too_much(process, size):
        return allocate(process, 1 if size > 2**36 else size)

    def fails_on_long_work(process, kernel, threads, *arguments):
        # The hogs and the busy offender launch with the seed 0, or sweep.
        if (kernel, arguments[1]) == (0, 0) or kernel == 1:
            raise RefusedError(code=hardware.INVALID_VALUE)
        launch(process, kernel, threads, *arguments)

    launch = CudaProcess.cu_launch
    patch(CudaProcess, "cu_allocate", never_too_much)
    patch(CudaProcess, "cu_launch", fails_on_long_work)


@breaks("mps.oom", "afterwards.no_xids", stages=("mps",))
def a_refused_allocation_that_reaches_the_neighbour(machine, patch):
    allocate = CudaProcess.cu_allocate

    def fault(process, size):
        if size > 2**36:
            process._fault(hardware.ILLEGAL_ADDRESS)
        return allocate(process, size)

    patch(CudaProcess, "cu_allocate", fault)


@breaks(
    *names_of(["stress"], "utilization", "process_use", "activity", "power_meter", "energy"),
    stages=("stress",),
)
def sensors_that_stand_still(machine, patch):
    def distort(gpu):
        gpu.gpm, gpu.utilization_pct, gpu.memory_utilization_pct, gpu.power_w = True, 0, 0, 300
        for process in gpu.processes:
            process.sm_pct = 0

    def lines(index, gpu, history):
        history.power_w = 100  # The energy counter grows at this rate.
        return original(index, gpu, history)

    original, machine.distort = nvml_stub._lines, distort
    patch(nvml_stub, "_lines", lines)


@breaks("copies.speeds", "afterwards.as_found")
def copies_fail_and_the_compute_mode_changes(machine, patch):
    def copy(process, *_):
        machine.driver.compute_modes[process.gpu] = hardware.EXCLUSIVE_PROCESS
        raise RefusedError(code=hardware.INVALID_VALUE)

    patch(CudaProcess, "cu_copy", copy)


@breaks("stress.runs", "copies.runs", stages=("stress", "copies"), stage_limit_s=8)
def work_that_never_ends(machine, patch):
    patch(CudaProcess, "cu_busy_us", lambda *_: (50_000,))


@breaks("afterwards.runs", "collector.readings")
def the_gpu_falls_off_the_bus(machine, patch):
    def distort(gpu):
        if machine.driver.contexts_created:
            gpu.failing["nvmlDevice"] = GPU_IS_LOST

    machine.distort = distort


@pytest.mark.parametrize(
    "case",
    [pytest.param(each, marks=[pytest.mark.long] * (each is not CASES[0])) for each in CASES],
    ids=lambda case: case.prepare.__name__,
)
def test_exactly_these_assumptions_break(machine, monkeypatch, case):
    case.prepare(machine, monkeypatch.setattr)
    found = machine.run(*case.stages, **case.settings)
    broken = with_status(found, "broken")
    assert broken == case.broken, [found[name] for name in broken ^ case.broken]


def test_every_assumption_has_a_case_that_breaks_it(recorded):
    listed = {each.assumption for each in judge_file(recorded)[1]}
    assert listed == {name for case in CASES for name in case.broken}
