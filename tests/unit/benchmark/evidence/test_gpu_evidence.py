"""The checks that a GPU mode was in force. Each test breaks one thing in a correct run."""

import json
from typing import get_args

import pytest

from cotenant.benchmark.evidence.checks import Observation
from cotenant.benchmark.evidence.gpu_checks import GPU_CHECKS, inventory_problems, judge_gpus
from cotenant.benchmark.evidence.gpu_observations import GpuObservations, SmReading
from cotenant.benchmark.metrics.gpu_state import parse_host_view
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
    """Return one reading a second, repeating `pcts`."""
    return [SmReading(second, pcts[second % len(pcts)]) for second in range(seconds)]


class CorrectRun:
    """What would be observed of a run whose mode is in force."""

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

    def failing_checks(self):
        found = {(each.check, each.outcome.verdict) for each in self.findings()}
        return {each for each in found if each[1] != "holds"}

    def observed(self, check):
        return next(each.outcome.observed for each in self.findings() if each.check == check)


@pytest.mark.parametrize(("mode", "options"), gpu_variants(), ids=str)
def test_a_mode_in_force_holds(mode, options):
    assert CorrectRun(mode, **options).failing_checks() == set()


SERVER = {"pid": 7, "name": "nvidia-cuda-mps-server"}
LIMITED = {"mode": "hami", "core_limit": True, "execution": "eager"}
TAKING_TURNS = {"mode": "fractions", "compute_mode": "time-slicing"}
STATIC = {"mode": "mps_v3", "partition": "static"}
VIOLATIONS = [
    ("idle_at_start", {"mode": "kai"}, lambda r: r.marks.update(idle=[card(GPU0, 900)])),
    ("no_foreign_process", {"mode": "hami"}, lambda r: r.processes.append({"pid": 9, "name": "x"})),
    ("same_gpu", {"mode": "time_slicing"}, lambda r: r.last.update(nvidia_smi=smi(GPU1))),
    (
        "same_gpu",
        {"mode": "exclusive", "attach": "uuid"},
        lambda r: r.first.update(nvidia_smi=smi(GPU1)),
    ),
    ("memory_seen", {"mode": "hami"}, lambda r: r.first.update(total_mib=40442)),
    ("sms_seen", {"mode": "mps"}, lambda r: r.first.update(sms=108)),
    ("memory_cap", {"mode": "hami"}, lambda r: r.first.update(start={"allocated_mib": 20736})),
    ("memory_cap", {"mode": "hami"}, lambda r: r.first["start"].update(allocated_mib=4096)),
    ("memory_cap", {"mode": "hami"}, lambda r: r.processes[0].update(memory_mib=30000)),
    ("memory_cap", {"mode": "kai"}, lambda r: r.first["start"].update(refusal=OOM)),
    ("compute_cap", LIMITED, lambda r: r.sm_use["tenant-1"].append(readings(97))),
    ("no_mps_in_nvml", TAKING_TURNS, lambda r: r.processes[0].update(mps=True)),
    ("mps_client", {"mode": "fractions"}, lambda r: r.processes[0].update(mps=False)),
    ("hami_library", {"mode": "volcano"}, lambda r: r.first["processes"][1].update(cuda=True)),
    ("no_hami_library", {"mode": "exclusive"}, lambda r: r.first["processes"][0].update(hami="/l")),
    ("mps_client", {"mode": "mps"}, lambda r: r.mps["pids"].pop()),
    ("mps_client", {"mode": "mps_plugin"}, lambda r: r.processes[0].update(mps=False)),
    ("no_mps", {"mode": "native_pair"}, lambda r: r.first.update(mps=True)),
    ("no_mps", {"mode": "native_pair"}, lambda r: r.processes[0].update(mps=True)),
    ("own_partition", STATIC, lambda r: r.last.update(env=r.first["env"])),
    ("own_partition", STATIC, lambda r: r.mps["partitions"][0].update(sms=8)),
    ("mig_instance", {"mode": "mig"}, lambda r: r.last.update(nvidia_smi=r.first["nvidia_smi"])),
    (
        "mig_instance",
        {"mode": "mig"},
        lambda r: r.last.update(nvidia_smi=smi(GPU0, ("4g.20gb", 5))),
    ),
]


@pytest.mark.parametrize(("check", "conf", "damage"), VIOLATIONS)
def test_each_check_fails_alone_on_its_own_violation(check, conf, damage):
    run = CorrectRun(**conf)
    damage(run)
    assert run.failing_checks() == {(check, "violated")}


def test_every_check_has_a_case_in_which_it_fails():
    assert {check for check, _, _ in VIOLATIONS} == set(GPU_CHECKS) == set(get_args(GpuCheck))


@pytest.mark.parametrize(
    ("check", "mode", "damage"),
    [
        # An engine that has fallen back to the CPU.
        ("same_gpu", "exclusive", lambda r: r.processes.clear()),
        # Any allocation fails on a full GPU, cap or no cap.
        ("memory_cap", "mps", lambda r: r.marks.update({"tenant-2": [card(GPU0, 20000)]})),
        ("memory_cap", "hami", lambda r: r.first["start"].update(refusal="CUDA_ERROR_UNKNOWN")),
        ("memory_cap", "hami", lambda r: r.first.update(start=None)),
        ("hami_library", "hami", lambda r: r.first.update(processes=[])),
    ],
)
def test_what_could_not_have_failed_proves_nothing(check, mode, damage):
    run = CorrectRun(mode)
    damage(run)
    assert run.failing_checks() == {(check, "inconclusive")}


@pytest.mark.parametrize(
    ("check", "conf"), [("mps_client", {"mode": "mps"}), ("no_mps_in_nvml", TAKING_TURNS)]
)
def test_a_tenant_without_a_gpu_process_is_neither_in_nor_outside_mps(check, conf):
    run = CorrectRun(**conf)
    run.processes.clear()
    assert run.failing_checks() == {(check, "inconclusive"), ("same_gpu", "inconclusive")}


@pytest.mark.parametrize("attribute", [True, False, None])
def test_fractions_that_take_turns_need_no_mps_client_whatever_cuda_says(attribute):
    run = CorrectRun(**TAKING_TURNS)
    for inside, process in zip(run.inside, run.processes, strict=True):
        inside["mps"], process["mps"] = attribute, False
    assert run.failing_checks() == set()


def test_a_container_with_every_gpu_is_on_the_instance_that_cuda_names():
    run = CorrectRun("mig")
    gpus = [smi(GPU1, ("3g.20gb", 2), ("3g.20gb", 3)), smi(GPU0, ("3g.20gb", 0), ("3g.20gb", 1))]
    for number, inside in enumerate(run.inside):
        inside |= {"nvidia_smi": "\n".join(gpus), "devices": 1, "uuid": GPU0}
        inside["mig_uuid"] = f"MIG-{number}"
    assert run.failing_checks() == set()
    run.last["mig_uuid"] = "MIG-0"
    assert run.failing_checks() == {("mig_instance", "violated")}


def test_instances_that_the_plugin_has_spread_are_not_blamed_on_its_policy():
    run = CorrectRun("mig", attach="plugin")
    run.last["nvidia_smi"] = smi(GPU1, ("3g.20gb", 5))
    assert run.failing_checks() == {("same_gpu", "violated")}
    assert run.observed("same_gpu").endswith("cannot pack MIG instances, so use attach=uuid")


@pytest.mark.parametrize(
    ("used_mib", "instances", "is_idle"), [(300, 7, True), (300, 0, False), (900, 7, False)]
)
def test_idle_mig_instances_may_hold_more_memory_than_a_whole_gpu(used_mib, instances, is_idle):
    run = CorrectRun("mig")
    gpu = card(GPU0, used_mib) | {"mig_instances": [{"uuid": f"MIG-{n}"} for n in range(instances)]}
    run.marks["idle"] = [gpu, card(GPU1)]
    at_start = parse_host_view(run.inspection()).marks["idle"]
    assert (not run.failing_checks(), not inventory_problems(run.plan, at_start)) == (
        is_idle,
        is_idle,
    )


def test_a_probe_that_prints_nothing_of_use_passes_no_check_that_needs_its_output():
    run = CorrectRun(**LIMITED)
    run.first.clear()
    own = [each for each in run.findings() if each.tenant == "tenant-1"]
    assert {each.check for each in own if each.outcome.verdict == "holds"} == {
        "running",
        "alone",
        "compute_cap",
    }


def test_an_mps_cap_is_said_to_be_per_process_and_a_pods_use_is_the_sum():
    run = CorrectRun("mps_plugin")
    run.processes.append(run.processes[0] | {"pid": 300})
    assert run.observed("memory_cap").startswith("per process: ")
    assert "2 GPU process(es) hold 18000 MiB" in run.observed("memory_cap")
    assert run.failing_checks() == set()
    run.processes[-1]["memory_mib"] = 19000
    assert run.failing_checks() == {("memory_cap", "violated")}


def test_an_mps_server_that_no_tenant_uses_is_no_violation():
    run = CorrectRun("exclusive")
    run.processes.append(SERVER)
    assert run.failing_checks() == set()


def test_plain_kai_finds_no_memory_limit_and_that_is_no_error():
    assert CorrectRun("kai").observed("memory_cap").startswith("no memory limit")


def test_equal_tenants_may_pair_up_in_any_way_and_unequal_ones_may_not():
    for share, failing_checks in (("equal", set()), ([0.6, 0.4], {("same_gpu", "violated")})):
        run = CorrectRun("time_slicing", gpus=2, share=share)
        run.inside[1]["nvidia_smi"], run.inside[2]["nvidia_smi"] = smi(GPU1), smi(GPU0)
        assert run.failing_checks() == failing_checks


def test_a_tenant_that_sees_every_gpu_is_on_none_for_sure():
    run = CorrectRun("exclusive")
    run.first["nvidia_smi"] = f"{smi(GPU0)}\n{smi(GPU1)}"
    assert ("same_gpu", "violated") in run.failing_checks()


@pytest.mark.parametrize(
    ("mode", "seen_mib", "verdict"),
    [("exclusive", 7711, "holds"), ("exclusive", 7000, "violated"), ("hami", 3640, "violated")],
)
def test_only_a_whole_card_may_lack_the_drivers_reserve(own_templates, mode, seen_mib, verdict):
    device = {"name": "gpu0", "uuid": GPU0, "kind": "gpu", "memory_mib": 8151, "sms": 30}
    site = gpu_plan().site.model_dump(exclude={"name"}, exclude_unset=True) | {"devices": [device]}
    own_templates("sites/small.yaml", json.dumps(site))
    run = CorrectRun(mode, site="small", model="smollm2-135m")
    run.first["total_mib"] = seen_mib
    [found, *_] = [each for each in run.findings() if each.check == "memory_seen"]
    assert found.outcome.verdict == verdict


def test_without_host_pid_an_engine_on_the_cpu_shows_in_the_gpus_memory():
    run = CorrectRun("exclusive")
    run.host_pid, run.used_mib = False, 4
    assert run.failing_checks() == {("same_gpu", "inconclusive")}


def test_without_host_pid_processes_are_not_claimed_to_have_been_checked():
    run = CorrectRun("native_pair")
    run.host_pid = False
    assert run.failing_checks() == set()
    assert "no_foreign_process" not in {each.check for each in run.findings()}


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
    now = parse_host_view({"host_pid": True, "now": {"gpus": gpus}, "marks": {}}).now
    found = inventory_problems(gpu_plan("hami"), now)
    assert [problem in each for each in found] == ([True] if problem else [])
