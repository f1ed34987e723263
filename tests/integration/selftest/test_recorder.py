"""What the self-check promises to whoever runs it, shown on the stand-in driver."""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from cotenant.selftest.archive import build_archive
from cotenant.selftest.recorder.processes import wait_until
from cotenant.selftest.recorder.result_file import ResultFile
from cotenant.stack.cache import conda_environment
from cotenant.stack.node.gpu_processes import DORMANT_GRAPHICS_MIB
from tests.gpu import cuda_process, hardware
from tests.gpu.cuda_process import CudaProcess
from tests.gpu.nvml_stub import Process
from tests.integration.selftest.machine import CONTAINER, Machine, with_status

long = pytest.mark.long


def python_of(release):
    return conda_environment(f"python-{release}", [f"python={release}"]) / "bin/python3"


def is_hogging(machine):
    """Tell whether the compute hog has a queue of kernels in flight."""
    with machine.driver.lock:
        return any(
            "compute_hog" in each.caller.words[-2] and each.cu_busy_us(0)[0] > 200_000
            for each in machine.driver.processes
        )


def occupy(machine, *indexes, listed=True):
    def distort(gpu):
        if machine.driver.uuids.index(gpu.uuid) in indexes:
            if listed:
                gpu.processes.append(Process(machine.driver.foreign_pid, 100))
            else:
                gpu.utilization_pct = 60

    machine.distort = distort


def assert_untouched(machine):
    assert machine.nvml.locked_mhz() == {}
    assert not any(machine.driver.xids.values())
    assert wait_until(lambda: not machine.driver.mps.daemons, 10)


@long
def test_on_the_oldest_python_everything_holds_and_nothing_is_left(machine, tmp_path):
    machine.distort = lambda gpu: setattr(gpu, "gpm", True)
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        found = machine.run(python=python_of("3.10"), env={"TMPDIR": scratch, "HOME": scratch})
        assert list(Path(scratch).iterdir()) == []
    assert (machine.exit_code, machine.content()["python"][:5]) == (0, "3.10.")
    assert set(found) - with_status(found, "held") == {"card.mig_profiles"}
    assert_untouched(machine)


@long
@pytest.mark.parametrize("release", ["3.7", "3.8", "3.9"])
def test_an_older_python_is_refused(machine, release):
    process = machine.start(python=python_of(release))
    stderr = process.communicate(timeout=60)[1]
    assert f"needs Python 3.10 or later, and this is Python {release}." in stderr
    assert (process.returncode, machine.result.exists()) == (2, False)


@long
def test_it_needs_no_root():
    if os.geteuid() or not Path("/usr/bin/python3").exists():
        pytest.skip("it takes root to become another user, and a Python that this user can read")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Machine(Path(folder)) as machine:
        Path(folder).chmod(0o777)
        nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        found = machine.run("mps", before=nobody, python="/usr/bin/python3")
        assert machine.result.stat().st_uid == 65534
    assert with_status(found, "broken") == set()
    assert {"mps.mps_client", "mps.terminate_busy"} <= with_status(found, "held")


@long
@pytest.mark.parametrize("driver", ["gives the host's PIDs", "gives the container's PIDs"])
def test_in_a_container_with_no_network(machine, driver):
    def translate(gpu):
        inner = {machine.driver.node_pid(e.caller): e.caller.pids[-1] for e in processes()}
        gpu.processes = [each for each in gpu.processes if each.pid in inner]
        for process in gpu.processes:
            process.pid = inner[process.pid]

    def processes():
        return machine.driver.processes

    by_pid = {"tenants.process_ids", "mps.mps_client", "mps.no_foreign_process"}
    if driver == "gives the container's PIDs":
        machine.distort = translate
    found = machine.run("mps", before=CONTAINER)
    assert (machine.content()["in_container"], with_status(found, "broken")) == (True, set())
    held = {"mps.clients", "mps.same_gpu", "mps.memory_cap", "mps.terminate_busy"}
    assert held <= with_status(found, "held")
    assert by_pid <= with_status(found, "held" if "container" in driver else "not tried")


@long
def test_in_a_container_it_still_notices_tenants_outside_mps(machine):
    machine.driver.faults = {"outside_mps"}
    assert "mps_v3.clients" in with_status(machine.run("mps_v3", before=CONTAINER), "broken")


def test_it_stays_off_gpus_in_use_and_names_no_one(machine):
    occupy(machine, 0, 1)
    found = machine.run()
    assert (machine.exit_code, machine.driver.contexts_created) == (1, 0)
    assert (with_status(found, "broken"), found["card.memory_mib"].status) == (set(), "held")
    assert "NVML lists 1 process" in found["mps.oom"].seen
    assert "stray-trainer" not in machine.result.read_text()


@long
def test_it_stays_off_a_busy_gpu_whose_processes_are_hidden(machine):
    occupy(machine, 0, listed=False)
    assert "it is busy" in machine.run()["native_pair.runs"].seen
    assert machine.driver.contexts_created == 0


@long
def test_a_small_card_is_used_beside_a_dormant_display_server_only(machine, monkeypatch):
    def distort(gpu):
        held_mib = DORMANT_GRAPHICS_MIB + (gpu.uuid == machine.driver.uuids[0])
        gpu.processes.append(Process(machine.driver.foreign_pid, held_mib, graphics=True))

    machine.distort = distort
    monkeypatch.setattr(cuda_process, "CONTEXT_MIB", 107)
    found = machine.run("native_pair")
    assert machine.content()["uuid"] == machine.driver.uuids[1]
    assert (machine.exit_code, with_status(found, "broken")) == (0, set())
    assert found["tenants.context_memory"][1::2] == ("held", "108 MiB")
    assert {"native_pair.no_foreign_process", "afterwards.as_found"} <= with_status(found, "held")


@long
def test_it_takes_the_first_idle_gpu(machine):
    occupy(machine, 0)
    assert machine.run("copies")["copies.speeds"].status == "held"
    assert machine.content()["uuid"] == machine.driver.uuids[1]


@long
@pytest.mark.parametrize(("visible", "status"), [("1", "held"), ("", "not tried")])
def test_it_keeps_to_the_gpu_that_it_was_granted(machine, visible, status):
    found = machine.run("copies", env={"CUDA_VISIBLE_DEVICES": visible})
    assert (found["copies.speeds"].status, machine.driver.contexts_created) == (
        status,
        len(visible),
    )
    assert machine.content().get("uuid") == (machine.driver.uuids[1] if visible else None)


@long
def test_it_leaves_when_another_process_arrives(machine):
    process = machine.start("native_pair", "mps")
    assert wait_until(lambda: is_hogging(machine), 120)
    occupy(machine, 0)
    process.communicate(timeout=120)
    found = machine.judged()
    assert (process.returncode, with_status(found, "broken")) == (1, set())
    for name in ("native_pair.memory_hog", "mps.oom"):
        assert "another process" in found[name].seen


@long
def test_it_changes_neither_a_compute_mode_nor_mig(machine):
    machine.driver.compute_modes[machine.driver.uuids[0]] = hardware.EXCLUSIVE_PROCESS
    found = machine.run("native_pair", "mps_v3")
    assert "compute mode" in found["native_pair.runs"].seen
    assert (with_status(found, "broken"), found["mps_v3.runs"].status) == (set(), "held")
    machine.result.unlink()
    machine.driver.mig_profile, machine.driver.contexts_created = "3g.20gb", 0
    machine.distort = lambda gpu: setattr(gpu, "mig_monitor", True)
    found = machine.run()
    assert (with_status(found, "broken"), machine.driver.contexts_created) == (set(), 0)
    assert {"card.mig_profiles", "card.memory_mib"} <= with_status(found, "held")


@long
def test_what_the_machine_lacks_is_not_tried(machine):
    machine.driver.version, machine.driver.card = "570.133.20", hardware.UNLISTED_CARD
    found = machine.run("mps_v3", "copies")
    assert all(words in found["mps_v3.runs"].seen for words in ("driver 615", "570.133.20"))
    assert "not list NVIDIA RTX Stand-in" in found["card.sms"].seen
    assert (machine.exit_code, with_status(found, "broken")) == (0, set())
    machine.result.unlink()
    found = machine.run("mps", env={"PATH": str(machine.folder)})
    assert "nvidia-cuda-mps-control is not" in found["mps.runs"].seen
    machine.result.unlink()
    (machine.driver.folder / "bin/nvidia-cuda-mps-server").unlink()
    assert "nvidia-cuda-mps-server is not" in machine.run("mps")["mps.runs"].seen


@long
def test_the_xid_that_follows_a_killed_process_stops_nothing(machine, monkeypatch):
    def on_exit(process):
        if process.is_busy:
            machine.driver.xids[process.gpu].append(45)

    monkeypatch.setattr(CudaProcess, "on_exit", on_exit)
    found = machine.run("native_pair", "mps_v3")
    assert (machine.exit_code, with_status(found, "broken")) == (0, set())
    assert found["mps_v3.runs"].status == "held"
    assert "only XID 45" in found["afterwards.no_xids"].seen


@long
def test_any_other_xid_stops_it(machine, monkeypatch):
    def on_exit(process):
        if "probe_gpu_copies" in " ".join(process.caller.words):
            machine.driver.xids[process.gpu].append(31)

    monkeypatch.setattr(CudaProcess, "on_exit", on_exit)
    found = machine.run("copies", "stress", "native_pair")
    assert "(XID 31)" in found["native_pair.runs"].seen
    assert found["afterwards.no_xids"][1::2] == ("broken", "XID 31")


@long
def test_when_mps_fails_the_result_has_the_daemons_log_and_the_clients_error(machine):
    machine.driver.faults = {"mps_server_fails"}
    machine.run("mps")
    logs = {each["program"]: each for each in machine.content()["stages"]["mps"]["logs"]}
    assert "Starting control daemon" in logs["the MPS daemon"]["raw"]
    assert "MPS refused this client" in logs["tenant-1"]["stderr"]


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGINT,
        *(
            pytest.param(each, marks=long)
            for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
        ),
    ],
)
def test_a_signal_while_an_mps_client_is_busy_leaves_no_process_and_no_fault(machine, number):
    """The stand-in raises an XID if an MPS client ends with kernels in flight."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        process = machine.start("mps", hog_s=60, env={"TMPDIR": scratch})
        assert wait_until(lambda: is_hogging(machine), 120)
        for _ in range(2):
            os.killpg(process.pid, number)  # A terminal signals the whole process group.
        process.communicate(timeout=120)
        if number == signal.SIGKILL:
            wait_until(lambda: not machine.processes_left(), 60)
        else:
            assert (process.returncode, list(Path(scratch).iterdir())) == (128 + number, [])
        assert machine.processes_left() == []
    assert_untouched(machine)
    found = machine.judged()
    assert (found["mps.oom"].status, found["mps.compute_hog"].status) == ("held", "not tried")
    assert with_status(found, "broken") == set()
    assert machine.content().get("finished", False) == (number != signal.SIGKILL)


@long
def test_a_kernel_that_hangs_under_mps_is_terminated_before_its_process(machine, monkeypatch):
    def hang(process, seconds):
        process._busy_until = 2**32 if process.mps else 0

    monkeypatch.setattr(CudaProcess, "_work", hang)
    found = machine.run("mps", "mps_v3", stage_limit_s=12)
    for name in ("mps", "mps_v3"):
        assert found[f"{name}.runs"].status == "broken"
        assert "within 12 s" in found[f"{name}.runs"].seen
        assert "sharing.py" in machine.content()["stages"][name]["traceback"]
    assert found["afterwards.as_found"].status == "held"
    assert_untouched(machine)


@long
def test_the_overall_limit_ends_it_when_every_stage_hangs(machine, monkeypatch):
    released, answer = threading.Event(), machine.driver._answer

    def hang(caller, verb, argument):
        if verb == "create_context":
            released.wait()
        return answer(caller, verb, argument)

    monkeypatch.setattr(machine.driver, "_answer", hang)
    found = machine.run(limit_s=15)
    released.set()
    assert (machine.exit_code, found["collector.runs"].status) == (1, "held")
    assert all("used up" in found[f"{name}.runs"].seen for name in ("copies", "mps"))
    assert found["afterwards.as_found"].status == "held"


def test_without_a_driver_it_says_so(machine):
    found = machine.run(env={"LD_LIBRARY_PATH": "", "PATH": os.defpath})
    if machine.content().get("uuid"):
        pytest.skip("this machine has a real GPU")
    assert with_status(found, "broken") == {"inventory.device", "collector.runs"}
    assert (machine.exit_code, "Not Found" in machine.stderr) == (1, True)


def test_it_refuses_a_result_that_exists_or_cannot_be_written(tmp_path):
    (tmp_path / "check.pyz").write_bytes(build_archive())
    for name, message in (("check.pyz", "exists already"), ("absent/out.json", "cannot write")):
        command = [sys.executable, "check.pyz", name]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert (ended.returncode, message in ended.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["check.pyz"]


@long
def test_the_result_names_no_host_user_variable_or_other_process(machine):
    home = machine.folder / "Ada Lovelace"
    home.symlink_to(sys.base_prefix)
    env = {"USER": "lovelace", "HOME": str(home), "GPU_TOKEN": "hunter2", "CUDA_HOME": "hunter2"}
    occupy(machine, 1)
    # Version 3 of the daemon prints its clients' command lines.
    found = machine.run("mps_v3", python=home / "bin/python3", env=env)
    text = machine.result.read_text()
    assert (found["mps_v3.clients"].status, ".../launcher.py" in text) == ("held", True)
    for private in ("ovelace", "Ada", "hunter2", "GPU_TOKEN", "stray", "pytest", "/tmp"):
        assert private not in text
    assert f"{platform.node()} " not in text


def test_names_are_removed_from_free_text_but_not_from_readings(tmp_path, monkeypatch):
    monkeypatch.setenv("USER", "gpu")
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    monkeypatch.setattr(platform, "node", lambda: "rack7.example.org")
    result = ResultFile(tmp_path / "result.json", tmp_path, {})
    stderr = 'gpu@rack7, rack7.example.org: File "/home/Ada Lovelace/env/ctypes.py", /data/ada/x.so'
    result.record(result.content, output={"stderr": stderr, "stdout": '{"gpu": "GPU-1/a+/b/c"}'})
    assert json.loads(result.path.read_text())["output"] == {
        "stderr": '...@..., ...: File ".../ctypes.py", .../x.so',
        "stdout": '{"gpu": "GPU-1/a+/b/c"}',
    }
