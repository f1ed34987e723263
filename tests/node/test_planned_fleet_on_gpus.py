"""Follows the README of each GPU mode's folder on the real node, with stand-in GPUs."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from cotenant.planning.deploy.folder import write_folder
from cotenant.stack.node import LocalNode
from tests.gpu.stand_in import GpuNode
from tests.node.harness import PYTHON, eventually
from tests.support.applied_folder import applied, kubectl
from tests.support.planned_mixes import GPU_MODES, demand, files_of, mix

pytestmark = pytest.mark.long
SERVER = "import socket\nserver = socket.create_server(('', 8000))\nwhile True: server.accept()"
# The SMs of an A100 that each of two tenants gets, where the mode limits them.
SMS = {"mps": 54, "mps_v3": 54, "mps_plugin": 54, "mig": 42}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    node = LocalNode(folder / "node")
    try:
        node.start()
        with GpuNode(node, folder / "stand-in", gpus=1) as gpu:
            values = (f"--from-literal=site.lab.{k}={v}" for k, v in gpu.env.items())
            kubectl(node.kubeconfig, "create", "secret", "generic", "model-fleet-private", *values)
            yield node, gpu
    finally:
        node.stop()


@pytest.mark.parametrize(
    ("mode", "options"),
    [*((x, {}) for x in GPU_MODES), ("mps_v3", {"partition": "static"})],
    ids=str,
)
def test_the_servers_start_under_their_mode(lab, own_templates, tmp_path, mode, options):
    node, gpu = lab
    site = {
        "namespace": "default",
        "node": node.name,
        "devices": [{"name": "gpu0", "card": "a100-40gb", "uuid": gpu.uuids[0]}],
        "host_paths": [*node.host_paths(), str(Path(sys.base_prefix).resolve()), *gpu.host_paths],
        "runtimes": {"collector": {"image": node.image}},
        "env": gpu.env,
        "resources": {"tenant": {"requests": {"cpu": "50m"}}},
        "may_change": ["plugin"],
        "plugins": gpu.plugins,
        "stack": {"volcano_memory_factor": str(gpu.profile.volcano_memory_factor)},
        "mig_layouts": {"3g.20gb+3g.20gb": "all-3g.20gb"},
    }
    workload = {"model": "/none", "kind": "chat", "weights_mib": 1, "kv_bytes_per_token": 1}
    workload |= {"engine": "custom", "image": node.image, "port": 8000, "context_tokens": 4096}
    script = f"import signal, sys\nsignal.signal(15, lambda *_: sys.exit())\n{SERVER}"
    workload["command"] = [str(gpu.engine_wrapper(PYTHON)), "-c", script]
    own_templates("sites/lab.yaml", json.dumps(site))
    own_templates("workloads/idle.yaml", json.dumps(workload))
    shares = [1] if mode == "exclusive" else [0.5, 0.5]
    demands = [demand(name, "idle") for name in "ab"[: len(shares)]]
    found = files_of(demands, [mix(mode, demands, shares, site="lab", **options)])
    write_folder(tmp_path / "fleet", found.files)

    unset = ["nvidia.com/device-plugin.config-", "nvidia.com/mig.config=all-disabled"]
    stock = (f"{key}={value}" for key, value in gpu.plugins["nvidia"].items())
    kubectl(node.kubeconfig, "label", "--overwrite", "node", node.name, *unset, *stock)
    # MIG cannot be turned off once another plugin holds the GPU.
    manager = gpu.operator.mig_manager
    eventually(lambda: not gpu.driver.mig_profile and manager.is_idle, "MIG is off")
    for command in re.findall(r"^    kubectl (label .*)", found.files["README.md"], re.MULTILINE):
        kubectl(node.kubeconfig, *shlex.split(command))

    def engines():
        running = [each for each in gpu.driver.processes if each.is_engine]
        return running if len(running) == len(shares) else None

    with applied(node.kubeconfig, tmp_path / "fleet", limit_s=150):
        running = eventually(engines, "the engines run")
        assert [each.sms for each in running] == [SMS.get(mode, 108)] * len(shares)
        assert all(bool(each.mps) == ("mps" in mode or mode == "fractions") for each in running)
