"""The MPS pod's program, against the stand-in for nvidia-cuda-mps-control."""

import json
import os
import subprocess
import sys

import httpx
import pytest
from mps_daemon import Daemon, MpsError, parse_table

from cotenant.stack.processes import free_port
from tests.gpu.driver import Driver
from tests.gpu.hardware import Grant, gpu_uuid
from tests.gpu.stubs import write_engine_wrapper
from tests.node.harness import eventually
from tests.support.pod_programs import PROGRAMS

GPUS = (gpu_uuid(0), gpu_uuid(1))


@pytest.fixture
def driver(tmp_path, monkeypatch):
    with Driver(tmp_path / "driver", lambda _: Grant(uuids=GPUS)) as driver:
        monkeypatch.setenv("PATH", str(driver.folder / "bin"), prepend=":")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.folder / "lib"), prepend=":")
        yield driver


@pytest.fixture
def connect(driver):
    """A function that starts an engine with the settings that `start` returned for its tenant."""
    engines = []

    def connect(tenant, gpu=GPUS[0]):
        env = {"CUDA_VISIBLE_DEVICES": gpu, "CUDA_MPS_PIPE_DIRECTORY": tenant["pipe_dir"]}
        env |= {"CUDA_MPS_SM_PARTITION": tenant["partition"]} if tenant["partition"] else {}
        program = write_engine_wrapper(driver.folder, "cat")
        engines.append(subprocess.Popen([program], stdin=subprocess.PIPE, env=os.environ | env))
        pid = engines[-1].pid
        return eventually(
            lambda: next(
                (p for p in driver.processes if p.is_engine and pid in p.caller.pids), None
            ),
            "the engine runs",
        )

    yield connect
    for engine in engines:
        engine.communicate()


def settings(folder, version, *gpus):
    unlimited = {"thread_pct": None, "memory_limit_mib": None, "chunks": None}
    names = (f"tenant-{number}" for number in range(1, 9))
    return {
        "folder": str(folder / "out"),
        "pipe_dir": str(folder / "pipe"),
        "version": version,
        "gpus": [
            {"uuid": uuid, "tenants": [unlimited | {"name": next(names)} | t for t in tenants]}
            for uuid, tenants in gpus
        ],
    }


def pids_of(*engines):
    return [engine.caller.pids[-1] for engine in engines]


@pytest.mark.parametrize("version", [2, 3])
def test_only_processes_that_reach_the_pipe_are_listed_as_clients(tmp_path, connect, version):
    daemon = Daemon(settings(tmp_path, version, (GPUS[0], [{}, {}])))
    tenants = daemon.start({})["tenants"]
    assert daemon.clients({})["pids"] == []
    engines = [connect(tenant) for tenant in tenants.values()]
    connect({"pipe_dir": str(tmp_path / "misspelled"), "partition": None})
    clients = daemon.clients({})
    assert (clients["pids"], clients["partitions"]) == (pids_of(*engines), [])
    assert {2: "echo get_client_list", 3: "client list --all"}[version] in clients["raw"]
    assert str(clients["pids"][0]) in clients["raw"]


def test_version_2_leaves_the_limits_to_the_clients(tmp_path, connect):
    daemon = Daemon(settings(tmp_path, 2, (GPUS[0], [{"thread_pct": 50}])))
    [tenant] = daemon.start({})["tenants"].values()
    assert tenant == {"pipe_dir": str(tmp_path / "pipe"), "partition": None, "sms": None}
    assert connect(tenant).sms == 108


def test_version_3_gives_each_tenant_a_namespace_with_its_limits(tmp_path, connect):
    first = [{"thread_pct": 75.0, "memory_limit_mib": 30000}, {"thread_pct": 25}]
    daemon = Daemon(settings(tmp_path, 3, (GPUS[0], first), (GPUS[1], [{"thread_pct": 50}])))
    tenants = daemon.start({})["tenants"].values()
    engines = map(connect, tenants, [GPUS[0], GPUS[0], GPUS[1]])
    assert [(e.sms, e.mps.memory_mib) for e in engines] == [(80, 30000), (26, None), (54, None)]


def test_partitions_are_read_back_and_replace_the_percentage(tmp_path, connect):
    wanted = [{"chunks": 27, "thread_pct": 50}, {"chunks": 13, "thread_pct": 25}]
    daemon = Daemon(settings(tmp_path, 3, (GPUS[0], wanted)))
    tenants = daemon.start({})["tenants"].values()
    assert [(tenant["sms"], connect(tenant).sms) for tenant in tenants] == [(54, 54), (26, 26)]
    assert daemon.clients({})["partitions"] == [
        {"id": tenant["partition"], "sms": tenant["sms"]} for tenant in tenants
    ]


def test_starting_twice_changes_nothing(tmp_path, driver):
    daemon = Daemon(settings(tmp_path, 3, (GPUS[0], [{"chunks": 40}])))
    assert daemon.start({}) == daemon.start({})
    assert len(driver.mps.daemons) == 1


@pytest.mark.parametrize(
    ("gpu", "tenants", "words"),
    [
        (gpu_uuid(7), [{}], ["no ready server for GPU-", "no CUDA-capable device is detected"]),
        (GPUS[0], [{"thread_pct": 150}], ["Cannot find MPS control", "Invalid namespace param"]),
        (GPUS[0], [{"chunks": 30}, {"chunks": 30}], ["--chunks=30", "Not enough free chunks"]),
    ],
)
def test_a_failed_start_quotes_the_daemon_and_leaves_nothing(tmp_path, driver, gpu, tenants, words):
    with pytest.raises(MpsError) as caught:
        Daemon(settings(tmp_path, 3, (gpu, tenants)), ready_limit_s=0).start({})
    assert [each for each in words if each not in str(caught.value)] == []
    assert (driver.mps.daemons, list((tmp_path / "pipe").iterdir())) == ([], [])


def test_a_missing_control_program_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MpsError, match="nvidia-cuda-mps-control could not be run"):
        Daemon(settings(tmp_path, 2, (GPUS[0], [{}]))).start({})


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("script", ["echo Usage: see the manual", "exit 1"])
def test_an_answer_that_is_not_understood_is_not_an_empty_list(
    tmp_path, monkeypatch, version, script
):
    program = tmp_path / "nvidia-cuda-mps-control"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Daemon(settings(tmp_path, version, (GPUS[0], [{}]))).clients({})["pids"] is None


def test_a_column_is_found_by_its_header_wherever_it_is():
    text = "A notice\nserver, linux-ns, pid, cmd\ngpu0, 4026531836, 51023, serve --ids 1,2\n"
    assert [row["pid"] for row in parse_table(text, "pid")] == ["51023"]
    with pytest.raises(MpsError, match="shorter"):
        parse_table("server,pid\ngpu0\n", "pid")


@pytest.mark.parametrize("version", [2, 3])
def test_sigterm_stops_the_daemon_and_empties_the_pipe_folder(tmp_path, driver, version):
    port = free_port(0)
    argument = json.dumps(settings(tmp_path, version, (GPUS[0], [{}])) | {"port": port})

    def start():
        try:
            return httpx.post(f"http://127.0.0.1:{port}/start", json={}, trust_env=False).json()
        except httpx.ConnectError:
            return None

    command = [sys.executable, PROGRAMS / "mps_daemon.py", argument]
    pod = subprocess.Popen(command, stdout=subprocess.PIPE)
    try:
        assert list(eventually(start, "it answers")["tenants"]) == ["tenant-1"]
    finally:
        pod.terminate()
    assert b"Exit with status 0" in pod.communicate(timeout=30)[0]
    assert (driver.mps.daemons, list((tmp_path / "pipe").iterdir())) == ([], [])
