"""Tests that the API server and the first node's pods can reach pods on the second test node."""

import ipaddress
import socket
import sys
from pathlib import Path

import pytest
from kubernetes.stream import portforward, stream

from tests.node.harness import PYTHON, Harness, eventually
from tests.support.second_node import POD_SUBNET, SecondNode

ECHO_PEER_ADDRESS = """
import socket
server = socket.create_server(("", 8000))
print("listening", flush=True)
while True:
    connection, (address, _) = server.accept()
    connection.sendall(address.encode())
    connection.close()
"""
CLIENT = (
    "import socket, sys; print(socket.create_connection((sys.argv[1], 8000), 20).recv(99).decode())"
)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Yield the harness, and the address of a server on each node."""
    folder = tmp_path_factory.mktemp("two-nodes")
    harness = Harness(folder / "first", as_user=[])
    first = harness.node
    programs = [*first.host_paths(), Path(sys.base_prefix).resolve()]
    second = SecondNode(first, folder / "second", image_folders=programs)
    try:
        first.start()
        with second:
            harness.create_pod("first", [PYTHON, "-c", ECHO_PEER_ADDRESS])
            container = {
                "name": "main",
                "image": first.image,
                "command": [PYTHON, "-c", ECHO_PEER_ADDRESS],
            }
            spec = {
                "containers": [container],
                "nodeSelector": {"kubernetes.io/hostname": second.name},
            }
            harness.api().create_namespaced_pod(
                "default", {"metadata": {"name": "second"}, "spec": spec}
            )
            addresses = {
                name: harness.wait_for(name, "Running").pod_ip for name in ("first", "second")
            }
            eventually(lambda: all(map(harness.log, addresses)), "both servers listen")
            yield harness, addresses
    finally:
        first.stop()


def test_a_pod_has_the_second_nodes_network_and_its_log_can_be_read(servers):
    harness, addresses = servers
    subnet = ipaddress.ip_network(POD_SUBNET)
    assert [ipaddress.ip_address(each) in subnet for each in addresses.values()] == [False, True]
    assert harness.log("second") == "listening\n"


@pytest.mark.parametrize(("client", "server"), [("first", "second"), ("second", "first")])
def test_pods_reach_each_other_across_nodes_under_their_own_addresses(servers, client, server):
    harness, addresses = servers
    execute = harness.api().connect_get_namespaced_pod_exec
    command = [PYTHON, "-c", CLIENT, addresses[server]]
    reply = stream(execute, client, "default", command=command, stdout=True, stderr=True)
    assert reply.strip() == addresses[client]


def test_a_port_of_the_second_nodes_pod_can_be_forwarded(servers):
    forward = servers[0].api().connect_get_namespaced_pod_portforward
    connection = portforward(forward, "second", "default", ports="8000").socket(8000)
    connection.settimeout(60)
    assert connection.recv(99, socket.MSG_WAITALL) == b"127.0.0.1"
