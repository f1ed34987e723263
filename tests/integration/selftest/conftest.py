import pytest

from tests.integration.selftest.machine import Machine


@pytest.fixture
def command_warehouse():
    """Start no Postgres, since `cotenant selftest` needs none."""


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The result of MPS and the copies on a sound GPU."""
    with Machine(tmp_path_factory.mktemp("recorded")) as machine:
        machine.run("mps", "copies")
    assert machine.exit_code == 0, machine.said
    return machine.result
