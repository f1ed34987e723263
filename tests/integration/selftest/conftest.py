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
    """A result file with the MPS and copy stages, recorded on a healthy stand-in GPU."""
    with Machine(tmp_path_factory.mktemp("recorded")) as machine:
        machine.run("mps", "copies")
    assert machine.exit_code == 0, machine.stderr
    return machine.result
