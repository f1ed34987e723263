"""Each bundled probe's real tool in real pods, fetched by the node's owner on first use.

With RECORD_PROBE_LOGS=1, the launchers' and lone pods' logs replace the sample logs.
"""

import os
import platform
import re

import pytest
from kubernetes.stream import stream

from cotenant.config.probe_templates import Probe
from cotenant.kube.agents import pod_programs
from cotenant.probes.runner import PodSetting, runner_config
from tests.node.harness import eventually
from tests.support.probe_runs import SAMPLES, parse_log

pytestmark = pytest.mark.long

_OBTAIN = """(lambda module: [
    module("stack.pod_software").obtain_probe_tools(
        module("config.probe_templates").Probe(**{probe!r})
    ),
    str(module("common.paths").cache_dir()),
])(lambda name: __import__("importlib").import_module("cotenant." + name))"""
_BRIEF = {
    "fio": {"size_mib": 256, "duration_s": 2},
    "iostat": {"interval_s": 1},
    "vmstat": {"interval_s": 1},
    "stress-ng": {"duration_s": 2},
    "custom": {"samples": 3, "pause_s": 1},
    "hwloc": {},
    "iperf3": {"duration_s": 1},
    "mpi-pingpong": {"seconds_per_size": 0.1},
}


class Pods:
    def __init__(self, harness, probe, options):
        self.harness, self.probe, self.options = harness, probe, options
        self.folder, self.cache = harness.call(_OBTAIN.format(probe=probe.model_dump()))
        programs = {"metadata": {"name": probe.name}, "data": pod_programs()}
        harness.api().create_namespaced_config_map("default", programs)

    def start(self, part, **setting):
        name = f"{self.probe.name}-{part}"
        setting = PodSetting(pod=name, program_folder=self.folder, **setting)
        config = runner_config(self.probe, self.options, setting)
        volumes = {
            self.cache: {"hostPath": {"path": self.cache}},
            setting.programs_dir: {"configMap": {"name": self.probe.name}},
            setting.work_dir: {"emptyDir": {}},
            setting.scratch_dir: {"emptyDir": {}},
        }
        variables = [f"{name}={value}" for name, value in config.env.items()]
        words = [word.replace("$", "$$") for word in ("env", *variables, *config.command)]
        self.harness.create_pod(
            name, words, volumes=volumes, hostPID="host_pid" in self.probe.needs
        )
        return name, config

    def execute(self, name, command):
        call = self.harness.api().connect_get_namespaced_pod_exec
        words = ["sh", "-c", '"$@" && echo yes', "sh", *command]
        return "yes" in stream(call, name, "default", command=words, stdout=True, stderr=True)

    def worker(self, number):
        name, config = self.start(f"worker-{number}", shape="launcher", role="worker")
        address = self.harness.wait_for(name, "Running").pod_ip
        eventually(lambda: self.execute(name, config.ready), f"{name} listens")
        return address

    def readings(self, name):
        self.harness.wait_for(name, "Succeeded")
        log = self.harness.log(name)
        sections, summary = parse_log(self.probe, [log.encode()])
        assert (summary.status, summary.failure) == ("succeeded", None)
        if os.environ.get("RECORD_PROBE_LOGS"):
            masked = log.replace(platform.release(), "0.0.0").replace(platform.version(), "#1")
            masked = re.sub(r'(name="LinuxCgroup" value=")[^"]*', r"\1/", masked)
            (SAMPLES / f"{self.probe.name}.log").write_text(masked)
        return [each for section in sections for each in section.readings]


@pytest.fixture(autouse=True)
def _leave_no_pod(harness):
    yield
    harness.api().delete_collection_namespaced_pod("default", grace_period_seconds=0)


@pytest.mark.parametrize("name", _BRIEF)
def test_a_real_tool_gives_all_that_its_plots_need(harness, catalogue, name):
    probe = catalogue.get(Probe, name)
    pods = Pods(harness, probe, _BRIEF[name])
    if probe.workers:
        workers = {f"worker-{number}": pods.worker(number) for number in (1, 2)}
        pod, _ = pods.start("launcher", shape="launcher", role="launcher", workers=workers)
    else:
        pod, _ = pods.start("main")

    readings = pods.readings(pod)

    plotted = {value for plot in probe.plots for value in plot.values} - {"gpus"}
    assert {each.name for each in readings} >= (plotted or {"load_1m"})
    if probe.workers:
        assert {each.labels["worker"] for each in readings} == {"worker-1", "worker-2"}


def test_pidstat_tells_a_busy_tenant_from_an_idle_one(harness, catalogue):
    work = {"tenant-1": "while :; do :; done", "tenant-2": "sleep 600"}
    markers = {tenant: f"/cotenant/{tenant}" for tenant in work}
    for tenant, script in work.items():
        harness.create_pod(
            tenant, ["sh", "-c", script], volumes={markers[tenant]: {"emptyDir": {}}}
        )
        harness.wait_for(tenant, "Running")
    pods = Pods(harness, catalogue.get(Probe, "pidstat"), {"interval_s": 1})
    pod, config = pods.start("main", shape="beside", tenants=markers)
    harness.wait_for(pod, "Running")
    eventually(lambda: harness.log(pod).count("COTENANT EXIT") >= 6, "it has taken six samples")
    pods.execute(pod, config.stop)

    readings = pods.readings(pod)

    cpu = {tenant: [] for tenant in work}
    for each in readings:
        if each.name == "tenant_cpu_pct":
            cpu[each.labels["tenant"]].append(each.value)
    assert max(cpu["tenant-1"]) > 0
    assert cpu["tenant-2"] == [0] * len(cpu["tenant-1"])
    assert any(each.labels.get("program", "").startswith("kube") for each in readings)
