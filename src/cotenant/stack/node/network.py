"""The pods' network, which is one bridge that leads nowhere else, and the relay into it."""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Mapping

from cotenant.stack.node.layout import BRIDGE, CONFIG_DIR, NODE_IP, POD_SUBNET
from cotenant.stack.processes import run_checked
from cotenant.stack.state import write_private

NETWORK_FILE = CONFIG_DIR / "cni" / "pods.conflist"
_CHUNK_BYTES = 256 * 1024


def create_network(env: Mapping[str, str]) -> None:
    """Create the bridge, and write the CNI configuration that attaches pods to it."""
    prefix_length = POD_SUBNET.partition("/")[2]
    for arguments in (
        "link set lo up",
        # Without an address of its own, a bridge changes it as pods come and go.
        f"link add {BRIDGE} address 02:00:00:00:00:01 type bridge",
        f"address add {NODE_IP}/{prefix_length} dev {BRIDGE}",
        f"link set {BRIDGE} up",
    ):
        run_checked(["ip", *arguments.split()], env)
    write_private(NETWORK_FILE, _network_text())


def _network_text() -> str:
    addresses = {"type": "host-local", "ranges": [[{"subnet": POD_SUBNET, "gateway": NODE_IP}]]}
    bridge = {"type": "bridge", "bridge": BRIDGE, "ipam": addresses}
    return json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})


def start_relay(listener: socket.socket, port: int) -> None:
    """Forward the connections of `listener` to a loopback port, until `listener` is closed.

    The listener is in the host's network and the port in the node's. The threads block, so an idle
    relay costs nothing.
    """
    threading.Thread(target=_accept, args=(listener, port), daemon=True).start()


def _accept(listener: socket.socket, port: int) -> None:
    while listener.fileno() != -1:
        try:
            client, _ = listener.accept()
            threading.Thread(target=_serve, args=(client, port), daemon=True).start()
        except (OSError, RuntimeError):  # Out of descriptors or threads, for now.
            time.sleep(0.1)


def _serve(client: socket.socket, port: int) -> None:
    with (
        contextlib.suppress(OSError),
        client,
        socket.create_connection(("127.0.0.1", port)) as server,
    ):
        for side in (client, server):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        requests = threading.Thread(target=_copy, args=(client, server), daemon=True)
        requests.start()
        _copy(server, client)
        requests.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    try:
        while chunk := source.recv(_CHUNK_BYTES):
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        # This wakes the thread that copies in the other direction.
        for side in (source, sink):
            with contextlib.suppress(OSError):
                side.shutdown(socket.SHUT_RDWR)
