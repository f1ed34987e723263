"""The whole embedded stack, started once by its own command, in a home with a space in its path."""

import pytest

from cotenant.stack.node import inspect_host
from tests.support.real_stack import RealStack


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    # No skip: a machine that cannot run the product must not pass its tests.
    assert inspect_host().problems == []
    stack = RealStack(tmp_path_factory.mktemp("e2e") / "my home")
    try:
        stack.up()
        yield stack
    finally:
        stack.command("down")
