import json
from typing import get_args

import pytest

from cotenant.benchmark.evidence.checks import Observation
from cotenant.benchmark.evidence.gpu_checks import GPU_CHECKS, inventory_problems, judge_gpus
from cotenant.benchmark.evidence.gpu_observations import GpuObservations, SmReading
from cotenant.benchmark.metrics.gpu_state import parse_outside
from cotenant.config.templates import GpuCheck
from tests.support.builders import gpu_plan, gpu_variants

GPU0, GPU1 = (device.uuid for device in gpu_plan().site.devices)
OOM = "CUDA_ERROR_OUT_OF_MEMORY"


def smi(uuid, *instances):
    lines = [f"  MIG {name}     Device  0: (UUID: MIG-{own})" for name, own in instances]
    return "\n".join([f"GPU 0: NVIDIA A100-SXM4-40GB (UUID: {uuid})", *lines])


def card(uuid, used_mib=0, processes=()):
    memory = {"memory_mib": 40960, "memory_used_mib": used_mib, "memory_free_mib": 40400 - used_mib}
    return {"uuid": uuid, **memory, "processes": list(processes)}


def readings(*pcts, seconds=40):
    """One a second, repeating `pcts`."""
    return [SmReading(second, pcts[second % len(pcts)]) for second in range(seconds)]


class World:
    """What would be observed of a mode that is in force. A test then spoils one thing."""

    def __init__(self, mode, **params):
        self.plan = gpu_plan(mode, **params)
        self.inside = [self._inside(number, each) for number, each in enumerate(self.plan.tenants)]
        self.first, self.last = self.inside[0], self.inside[-1]
        self.processes = [
            {
                "pid": 100 + number,
                "tenant": each.name,
                "memory_mib": 9000,
                "mps": each.checks("mps_client"),
            }
            for number, each in enumerate(self.plan.tenants)
        ]
        self.marks = {name: [card(GPU0), card(GPU1)] for name in ("idle", *self.names)}
        self.host_pid, self.loaded_alone, self.used_mib = True, False, 18000
        self.sm_use = {name: [readings(20), readings(48)] for name in self.names}
        partitions = [{"id": name, "sms": 54} for name in self.names]
        listed = {"pids": [each["pid"] for each in self.processes], "partitions": partitions}
        self.mps = listed if self.plan.mode.mps_daemon else None

    @property
    def names(self):
        return [tenant.name for tenant in self.plan.tenants]

    def _inside(self, number, tenant):
        grant, profiles = tenant.grant, self.plan.node.mig_profiles
        tried = grant.allocation_to_try_mib(self.plan.site.device)
        capped = {"allocated_mib": (grant.memory_limit_mib or 0) - 512, "refusal": OOM}
        hami = "/usr/local/vgpu/libvgpu.so" if tenant.checks("hami_library") else None
        return {
            "nvidia_smi": smi(
                [GPU0, GPU1][tenant.slot], *[(name, number) for name in profiles[:1]]
            ),
            "total_mib": grant.memory_seen_mib * 0.987,
            "sms": grant.sms,
            "mps": tenant.checks("mps_client"),
            "start": capped if grant.memory_limit_mib else {"allocated_mib": tried},
            "processes": [{"pid": 1, "cuda": True, "hami": hami}, {"pid": 2, "cuda": False}],
            "env": {"CUDA_MPS_SM_PARTITION": tenant.name},
        }

    def inspection(self):
        def on(uuid):
            here = [
                name
                for name, each in zip(self.names, self.inside, strict=True)
                if uuid in each.get("uuid", each.get("nvidia_smi", GPU0))
            ]
            found = [each for each in self.processes if each.get("tenant") in (None, *here)]
            return card(uuid, self.used_mib, found) | ({} if self.host_pid else {"processes": None})

        marks = {name: {"gpus": gpus} for name, gpus in self.marks.items()}
        return {"host_pid": self.host_pid, "now": {"gpus": [on(GPU0), on(GPU1)]}, "marks": marks}

    def findings(self):
        printed = (
            f"[HAMI-core Msg]\ncotenant-probe {json.dumps(each)}\nbye" for each in self.inside
        )
        seen = {
            name: Observation("running", 0, [], text)
            for name, text in zip(self.names, printed, strict=True)
        }
        return judge_gpus(
            GpuObservations(
                self.plan, seen, self.inspection(), self.mps, self.sm_use, self.loaded_alone
            )
        )

    def doubts(self):
        found = {(each.check, each.outcome.verdict) for each in self.findings()}
        return {each for each in found if each[1] != "holds"}

    def observed(self, check):
        return next(each.outcome.observed for each in self.findings() if each.check == check)


@pytest.mark.parametrize(("mode", "options"), gpu_variants(), ids=str)
def test_a_mode_in_force_holds(mode, options):
    assert World(mode, **options).doubts() == set()


SERVER = {"pid": 7, "name": "nvidia-cuda-mps-server"}
LIMITED = {"mode": "hami", "core_limit": True, "execution": "eager"}
TAKING_TURNS = {"mode": "fractions", "compute_mode": "time-slicing"}
STATIC = {"mode": "mps_v3", "partition": "static"}
VIOLATIONS = [
    ("idle_at_start", {"mode": "kai"}, lambda w: w.marks.update(idle=[card(GPU0, 900)])),
    ("no_foreign_process", {"mode": "hami"}, lambda w: w.processes.append({"pid": 9, "name": "x"})),
    ("same_gpu", {"mode": "time_slicing"}, lambda w: w.last.update(nvidia_smi=smi(GPU1))),
    (
        "same_gpu",
        {"mode": "exclusive", "attach": "uuid"},
        lambda w: w.first.update(nvidia_smi=smi(GPU1)),
    ),
    ("memory_seen", {"mode": "hami"}, lambda w: w.first.update(total_mib=40442)),
    ("sms_seen", {"mode": "mps"}, lambda w: w.first.update(sms=108)),
    ("memory_cap", {"mode": "hami"}, lambda w: w.first.update(start={"allocated_mib": 20736})),
    ("memory_cap", {"mode": "hami"}, lambda w: w.first["start"].update(allocated_mib=4096)),
    ("memory_cap", {"mode": "hami"}, lambda w: w.processes[0].update(memory_mib=30000)),
    ("memory_cap", {"mode": "kai"}, lambda w: w.first["start"].update(refusal=OOM)),
    ("compute_cap", LIMITED, lambda w: w.sm_use["tenant-1"].append(readings(97))),
    ("no_mps_in_nvml", TAKING_TURNS, lambda w: w.processes[0].update(mps=True)),
    ("mps_client", {"mode": "fractions"}, lambda w: w.processes[0].update(mps=False)),
    ("hami_library", {"mode": "volcano"}, lambda w: w.first["processes"][1].update(cuda=True)),
    ("no_hami_library", {"mode": "exclusive"}, lambda w: w.first["processes"][0].update(hami="/l")),
    ("mps_client", {"mode": "mps"}, lambda w: w.mps["pids"].pop()),
    ("mps_client", {"mode": "mps_plugin"}, lambda w: w.processes[0].update(mps=False)),
    ("no_mps", {"mode": "native_pair"}, lambda w: w.first.update(mps=True)),
    ("no_mps", {"mode": "native_pair"}, lambda w: w.processes[0].update(mps=True)),
    ("own_partition", STATIC, lambda w: w.last.update(env=w.first["env"])),
    ("own_partition", STATIC, lambda w: w.mps["partitions"][0].update(sms=8)),
    ("mig_instance", {"mode": "mig"}, lambda w: w.last.update(nvidia_smi=w.first["nvidia_smi"])),
    (
        "mig_instance",
        {"mode": "mig"},
        lambda w: w.last.update(nvidia_smi=smi(GPU0, ("4g.20gb", 5))),
    ),
]


@pytest.mark.parametrize(("check", "conf", "spoil"), VIOLATIONS)
def test_each_check_fails_alone_on_its_own_fault(check, conf, spoil):
    world = World(**conf)
    spoil(world)
    assert world.doubts() == {(check, "violated")}


def test_every_check_has_a_case_in_which_it_fails():
    assert {check for check, _, _ in VIOLATIONS} == set(GPU_CHECKS) == set(get_args(GpuCheck))


@pytest.mark.parametrize(
    ("check", "mode", "spoil"),
    [
        # An engine that has fallen back to the CPU.
        ("same_gpu", "exclusive", lambda w: w.processes.clear()),
        # Any allocation fails on a full GPU, cap or no cap.
        ("memory_cap", "mps", lambda w: w.marks.update({"tenant-2": [card(GPU0, 20000)]})),
        ("memory_cap", "hami", lambda w: w.first["start"].update(refusal="CUDA_ERROR_UNKNOWN")),
        ("memory_cap", "hami", lambda w: w.first.update(start=None)),
        ("hami_library", "hami", lambda w: w.first.update(processes=[])),
    ],
)
def test_what_could_not_have_failed_proves_nothing(check, mode, spoil):
    world = World(mode)
    spoil(world)
    assert world.doubts() == {(check, "inconclusive")}


@pytest.mark.parametrize(
    ("check", "conf"), [("mps_client", {"mode": "mps"}), ("no_mps_in_nvml", TAKING_TURNS)]
)
def test_a_tenant_without_a_gpu_process_is_neither_in_nor_outside_mps(check, conf):
    world = World(**conf)
    world.processes.clear()
    assert world.doubts() == {(check, "inconclusive"), ("same_gpu", "inconclusive")}


@pytest.mark.parametrize("attribute", [True, False, None])
def test_fractions_that_take_turns_need_no_mps_client_whatever_cuda_says(attribute):
    world = World(**TAKING_TURNS)
    for inside, process in zip(world.inside, world.processes, strict=True):
        inside["mps"], process["mps"] = attribute, False
    assert world.doubts() == set()


def test_a_container_with_every_gpu_is_on_the_instance_that_cuda_names():
    world = World("mig")
    gpus = [smi(GPU1, ("3g.20gb", 2), ("3g.20gb", 3)), smi(GPU0, ("3g.20gb", 0), ("3g.20gb", 1))]
    for number, inside in enumerate(world.inside):
        inside |= {"nvidia_smi": "\n".join(gpus), "devices": 1, "uuid": GPU0}
        inside["mig_uuid"] = f"MIG-{number}"
    assert world.doubts() == set()
    world.last["mig_uuid"] = "MIG-0"
    assert world.doubts() == {("mig_instance", "violated")}


def test_instances_that_the_plugin_has_spread_are_not_blamed_on_its_policy():
    world = World("mig", attach="plugin")
    world.last["nvidia_smi"] = smi(GPU1, ("3g.20gb", 5))
    assert world.doubts() == {("same_gpu", "violated")}
    assert world.observed("same_gpu").endswith("cannot pack MIG instances, so use attach=uuid")


@pytest.mark.parametrize(
    ("used_mib", "instances", "is_idle"), [(300, 7, True), (300, 0, False), (900, 7, False)]
)
def test_idle_mig_instances_may_hold_more_memory_than_a_whole_gpu(used_mib, instances, is_idle):
    world = World("mig")
    gpu = card(GPU0, used_mib) | {"mig_instances": [{"uuid": f"MIG-{n}"} for n in range(instances)]}
    world.marks["idle"] = [gpu, card(GPU1)]
    at_start = parse_outside(world.inspection()).marks["idle"]
    assert (not world.doubts(), not inventory_problems(world.plan, at_start)) == (is_idle, is_idle)


def test_a_probe_that_prints_nothing_of_use_leaves_no_check_of_the_tenant_standing():
    world = World(**LIMITED)
    world.first.clear()
    own = [each for each in world.findings() if each.tenant == "tenant-1"]
    assert {each.check for each in own if each.outcome.verdict == "holds"} == {
        "running",
        "alone",
        "compute_cap",
    }


def test_an_mps_cap_is_said_to_be_per_process_and_a_pods_use_is_the_sum():
    world = World("mps_plugin")
    world.processes.append(world.processes[0] | {"pid": 300})
    assert world.observed("memory_cap").startswith("per process: ")
    assert "2 GPU process(es) hold 18000 MiB" in world.observed("memory_cap")
    assert world.doubts() == set()
    world.processes[-1]["memory_mib"] = 19000
    assert world.doubts() == {("memory_cap", "violated")}


def test_an_mps_server_that_no_tenant_uses_is_no_fault():
    world = World("exclusive")
    world.processes.append(SERVER)
    assert world.doubts() == set()


def test_plain_kai_finds_no_memory_limit_and_that_is_no_error():
    assert World("kai").observed("memory_cap").startswith("no memory limit")


def test_equal_tenants_may_pair_up_in_any_way_and_unequal_ones_may_not():
    for share, doubts in (("equal", set()), ([0.6, 0.4], {("same_gpu", "violated")})):
        world = World("time_slicing", gpus=2, share=share)
        world.inside[1]["nvidia_smi"], world.inside[2]["nvidia_smi"] = smi(GPU1), smi(GPU0)
        assert world.doubts() == doubts


def test_a_tenant_that_sees_every_gpu_is_on_none_for_sure():
    world = World("exclusive")
    world.first["nvidia_smi"] = f"{smi(GPU0)}\n{smi(GPU1)}"
    assert ("same_gpu", "violated") in world.doubts()


@pytest.mark.parametrize(
    ("mode", "seen_mib", "verdict"),
    [("exclusive", 7711, "holds"), ("exclusive", 7000, "violated"), ("hami", 3640, "violated")],
)
def test_only_a_whole_card_may_lack_the_drivers_reserve(own_templates, mode, seen_mib, verdict):
    device = {"name": "gpu0", "uuid": GPU0, "kind": "gpu", "memory_mib": 8151, "sms": 30}
    site = gpu_plan().site.model_dump(exclude={"name"}, exclude_unset=True) | {"devices": [device]}
    own_templates("sites/small.yaml", json.dumps(site))
    world = World(mode, site="small", model="smollm2-135m")
    world.first["total_mib"] = seen_mib
    [found, *_] = [each for each in world.findings() if each.check == "memory_seen"]
    assert found.outcome.verdict == verdict


def test_without_host_pid_an_engine_on_the_cpu_shows_in_the_gpus_memory():
    world = World("exclusive")
    world.host_pid, world.used_mib = False, 4
    assert world.doubts() == {("same_gpu", "inconclusive")}


def test_without_host_pid_processes_are_not_claimed_to_have_been_checked():
    world = World("native_pair")
    world.host_pid = False
    assert world.doubts() == set()
    assert "no_foreign_process" not in {each.check for each in world.findings()}


@pytest.mark.parametrize(
    ("gpus", "problem"),
    [
        ([card(GPU0, 30, [SERVER]), card(GPU1, 9000)], None),
        ([card(GPU1)], f"the node has no {GPU0}"),
        ([card(GPU0) | {"memory_mib": 81920}], "has 81920 MiB, not 40960"),
        ([card(GPU0, 9, [{"pid": 4, "name": "train"}])], "in use by train (PID 4)"),
        ([card(GPU0, 9000)], "9000 MiB of gpu0 are in use"),
    ],
)
def test_the_gpus_to_be_used_must_be_the_sites_and_idle(gpus, problem):
    now = parse_outside({"host_pid": True, "now": {"gpus": gpus}, "marks": {}}).now
    found = inventory_problems(gpu_plan("hami"), now)
    assert [problem in each for each in found] == ([True] if problem else [])
