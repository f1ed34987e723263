"""Fixtures for the end-to-end tests, which run against the whole embedded stack.

Airflow, Postgres, the Kubernetes node, llama.cpp on the CPU and AIPerf are all real. `cotenant up`
starts them once, in a home with a space in its path. The numbers in the files' names set their
order.
"""

import pytest

from cotenant.stack.node import inspect_host
from tests.support.real_stack import RealStack


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    # This fails instead of skipping: a machine that cannot run the product must not pass.
    assert inspect_host().problems == []
    stack = RealStack(tmp_path_factory.mktemp("e2e") / "my home")
    try:
        stack.up()
        yield stack
    finally:
        stack.command("down")
