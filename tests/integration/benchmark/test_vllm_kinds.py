"""Starts each planned command of the five-service example as the stand-in vLLM, in its share."""

import os
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from cotenant.benchmark.deploy.readiness import sample_request, why_no_answer
from tests.gpu.driver import Driver
from tests.gpu.hardware import Grant, MpsLimits, gpu_uuid
from tests.gpu.stubs import write_vllm
from tests.support.builders import gpu_plan
from tests.support.five_models import five_services, use_five_models


class Connection(HTTPConnection):
    def exchange(self, path, body, content_type):
        self.request("POST", path, body, {"Content-Type": content_type})
        reply = self.getresponse()
        return reply.status, reply.read()


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with Driver(tmp_path_factory.mktemp("driver"), lambda _: running.grant) as running:
        yield running


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    use_five_models(tmp_path, monkeypatch)


@contextmanager
def started(driver, tenant, *more_flags):
    """Run a tenant's command in its memory. Yield a connection, or its last words if it ends."""
    limit_mib, uuids = tenant.grant.memory_limit_mib, (gpu_uuid(0),)
    driver.grant = Grant(uuids, cap_mib=limit_mib)
    if tenant.checks("mps_client"):
        driver.grant = Grant(uuids, mps=MpsLimits(memory_mib=limit_mib))
    program = write_vllm(driver.folder, sys.executable)
    command = [program, *tenant.command[1:], "--host", "127.0.0.1", "--port", "0", *more_flags]
    env = os.environ | {"LD_LIBRARY_PATH": f"{driver.folder}/lib"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as server:
        try:
            if line := server.stdout.readline():
                with closing(Connection("127.0.0.1", int(line.split()[-1]), timeout=30)) as to:
                    yield to
            else:
                yield server.stderr.read().splitlines()[-1]
        finally:
            server.kill()
    for each in list(driver.processes):
        each.cu_destroy_context(0)


@pytest.mark.parametrize("mode", ["hami", "mps", "mig"])
def test_each_service_starts_in_its_default_share_and_answers_its_own_kind(driver, mode):
    plan = gpu_plan(mode, services=five_services())
    for tenant in plan.tenants:
        with started(driver, tenant) as connection:
            assert isinstance(connection, Connection), connection
            assert why_no_answer(connection, plan.for_tenant(tenant.name), full=True) is None
            chat = sample_request(plan.for_tenant_at(0))
            assert connection.exchange(*chat)[0] == (404 if tenant.index else 200)


def test_a_small_share_leaves_room_for_the_cuda_context(driver):
    services = [each | {"share": 0.06} for each in five_services()[2:4]]
    [embedder, _] = gpu_plan("hami", services=services).tenants
    with started(driver, embedder) as connection:
        assert isinstance(connection, Connection), connection
    with started(driver, embedder, "--gpu-memory-utilization", "0.85") as last_words:
        assert "Free memory on startup" in last_words


def test_whisper_with_one_request_in_flight_has_the_cache_that_vllm_wants_at_its_start(driver):
    speech = {"model": five_services()[4]["model"], "concurrency": 1}
    [tenant] = gpu_plan("hami", services=[speech]).tenants
    with started(driver, tenant) as connection:
        assert isinstance(connection, Connection), connection
    one_request = str((448 + 1504 + 16) * 20480)
    with started(driver, tenant, "--kv-cache-memory-bytes", one_request) as last_words:
        assert "more KV cache is needed" in last_words
