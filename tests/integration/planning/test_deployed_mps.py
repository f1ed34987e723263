"""The script of a deployed MPS daemon, against the stand-in for nvidia-cuda-mps-control."""

import os
import subprocess

import pytest

from cotenant.benchmark.plan.build import plan_run
from cotenant.planning.deploy.mps import daemon_script
from tests.gpu.driver import Driver
from tests.gpu.hardware import Grant, gpu_uuid
from tests.gpu.stubs import write_engine_wrapper
from tests.node.harness import eventually

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("mode", "options", "folders"),
    [
        ("mps", {}, ["."]),
        ("mps_v3", {}, ["gpu0/tenant1", "gpu0/tenant2"]),
        ("mps_v3", {"partition": "static"}, ["gpu0/tenant1", "gpu0/tenant2"]),
    ],
)
def test_the_daemon_serves_its_clients_until_it_is_stopped(
    catalogue, tmp_path, mode, options, folders
):
    params = {"site": "example-gpu", "share": [0.5, 0.3], "concurrency": [2]}
    plan = plan_run(catalogue, mode, params | options)
    (pipes := tmp_path / "pipes").mkdir()
    with Driver(tmp_path / "driver", lambda _: Grant(uuids=(gpu_uuid(1),))) as driver:
        env = {
            "PATH": f"{driver.folder / 'bin'}:{os.defpath}",
            "LD_LIBRARY_PATH": str(driver.folder / "lib"),
            "CUDA_MPS_PIPE_DIRECTORY": str(pipes),
            "CUDA_MPS_LOG_DIRECTORY": str(tmp_path / "logs"),
        }
        with subprocess.Popen(["sh", "-c", daemon_script(plan)], env=env) as daemon:
            try:
                last = pipes / folders[-1] / "ready"
                eventually(lambda: last.exists() or daemon.poll() is not None, "it is ready")
                assert daemon.poll() is None
                for folder, tenant in zip(folders, plan.tenants, strict=False):
                    own = {"CUDA_MPS_PIPE_DIRECTORY": str(pipes / folder)}
                    if partition := (pipes / folder / "ready").read_text().strip():
                        own["CUDA_MPS_SM_PARTITION"] = partition
                    client = client_of(driver, env | own)
                    assert client.mps
                    assert mode == "mps" or client.sms == tenant.grant.sms
            finally:
                daemon.terminate()
    assert (daemon.returncode, list(pipes.rglob("ready"))) == (0, [])


def client_of(driver, env):
    """Start an engine, and return the driver's record of it."""
    program = write_engine_wrapper(driver.folder, "cat")
    with subprocess.Popen([program], stdin=subprocess.PIPE, env=env) as engine:
        return eventually(
            lambda: next(
                (x for x in driver.processes if x.is_engine and engine.pid in x.caller.pids), None
            ),
            "the engine runs",
        )
