"""The pods' network: one bridge, which leads nowhere else."""

import json
from collections.abc import Mapping

from cotenant.stack.node.layout import BRIDGE, CONFIG_DIR, NODE_IP, POD_SUBNET
from cotenant.stack.private_files import write_private
from cotenant.stack.processes import run_checked

NETWORK_FILE = CONFIG_DIR / "cni" / "pods.conflist"


def create_network(env: Mapping[str, str]) -> None:
    prefix_length = POD_SUBNET.partition("/")[2]
    for arguments in (
        "link set lo up",
        # Without an address of its own, a bridge changes it as pods come and go.
        f"link add {BRIDGE} address 02:00:00:00:00:01 type bridge",
        f"address add {NODE_IP}/{prefix_length} dev {BRIDGE}",
        f"link set {BRIDGE} up",
    ):
        run_checked(["ip", *arguments.split()], env)
    write_private(NETWORK_FILE, network_text())


def network_text() -> str:
    addresses = {"type": "host-local", "ranges": [[{"subnet": POD_SUBNET, "gateway": NODE_IP}]]}
    bridge = {"type": "bridge", "bridge": BRIDGE, "ipam": addresses}
    return json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
