"""Fixtures for the end-to-end tests of GPU modes, which need no GPU.

The tests run against a real Kubernetes node with stand-in GPUs and a stand-in GPU Operator. Airflow
and Postgres are real, and reach the node by a kubeconfig, as they would reach a user's cluster.
llama.cpp computes on the CPU, so no timing here says anything about a GPU.
"""

import pytest

from cotenant.stack.node import LocalNode
from tests.gpu.stand_in import GpuNode
from tests.support.gpu_stack import GpuStack


@pytest.fixture(scope="package")
def gpu_stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    node = LocalNode(folder / "node")
    try:
        node.start()
        with GpuNode(node, folder / "stand-in") as gpu:
            stack = GpuStack(folder / "home", node, gpu)
            try:
                stack.set_up_as_a_user_would()
                yield stack
            finally:
                stack.command("down")
    finally:
        node.stop()


@pytest.fixture
def stack(gpu_stack):
    """Yield the shared stack, and check afterwards that the test left the node as it found it."""
    before = gpu_stack.node_state()
    gpu_stack.gpu.history.clear()
    yield gpu_stack
    gpu_stack.gpu.faults, gpu_stack.gpu.kai_hami_core = set(), False
    assert gpu_stack.leftovers() == []
    assert gpu_stack.node_state() == before
