"""The agent client, against the real server that pods run."""

import random
import socket

import pytest
from pod_server import CHUNK_BYTES, Outbox, make_server

from cotenant.common.errors import CotenantError
from cotenant.kube.agents import Agent
from tests.support.stub_server import serving

CONTENT = random.Random(1).randbytes(3 * CHUNK_BYTES + 17)


@pytest.fixture
def dial(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "records").write_bytes(CONTENT)
    with serving(make_server(0, Outbox(tmp_path / "out"), {})) as server:
        yield lambda: socket.create_connection(server.server_address)


def agent_at(dial, require_alive=lambda: None):
    return Agent("the pod", dial, require_alive, retry_timeout_s=0.5)


def test_a_file_arrives_whole_although_the_connection_breaks(dial):
    sockets = []
    agent = agent_at(lambda: sockets.append(dial()) or sockets[-1])
    [file] = agent.files(".")
    sockets[0].shutdown(socket.SHUT_RDWR)
    assert agent.fetch(file) == CONTENT
    assert len(sockets) == 2


@pytest.mark.parametrize("damaged", [CONTENT[:-1], b"x" + CONTENT[1:]], ids=["cut", "changed"])
def test_a_damaged_file_is_refused(dial, tmp_path, damaged):
    agent = agent_at(dial)
    [file] = agent.files(".")
    (tmp_path / "out" / "records").write_bytes(damaged)
    with pytest.raises(CotenantError, match="records did not arrive whole"):
        agent.fetch(file)


def test_nothing_outside_the_outbox_is_offered(dial):
    with pytest.raises(CotenantError, match="outside the outbox"):
        agent_at(dial).files("..")


def test_a_silent_pod_is_given_up_and_a_dead_one_names_its_cause():
    def refused():
        raise ConnectionError("refused")

    def dead():
        raise CotenantError("it ran out of memory")

    with pytest.raises(CotenantError, match="Lost contact with the pod"):
        agent_at(refused).call("describe")
    with pytest.raises(CotenantError, match="out of memory"):
        agent_at(refused, dead).call("describe")
