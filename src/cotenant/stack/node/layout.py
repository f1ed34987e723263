"""The node's names, addresses and folders, and the plan that it boots from.

Addresses and inner paths can be fixed, since they exist only in the node's namespaces.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from cotenant.stack.state import write_private

NODE_NAME = "cotenant-local"
IMAGE = "localhost/cotenant-host:1"

BRIDGE = "cotenant0"
NODE_IP = "10.88.0.1"
POD_SUBNET = "10.88.0.0/24"
API_PORT = 6443
ETCD_PORT = 2379
KUBELET_PORT = 10250

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

RUN_DIR = Path("/run/cotenant")
BIN_DIR = RUN_DIR / "bin"
CONFIG_DIR = RUN_DIR / "config"
CONTAINERD_SOCKET = Path("/run/containerd/containerd.sock")


@dataclass(frozen=True)
class KeyPair:
    certificate: Path
    key: Path


@dataclass(frozen=True)
class StateFolder:
    """The paths in the folder that holds the node's state."""

    root: Path

    @property
    def kubeconfig(self) -> Path:
        return self.root / "kubeconfig"

    @property
    def plan(self) -> Path:
        return self.root / "plan.json"

    @property
    def cgroup_record(self) -> Path:
        return self.root / "cgroups.json"

    @property
    def gpu_offer(self) -> Path:
        return self.root / "gpus.json"

    @property
    def gpu_process_socket(self) -> Path:
        return self.root / "gpu-processes" / "socket"

    @property
    def etcd(self) -> Path:
        return self.root / "etcd"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def scratch(self) -> Path:
        """The folder of containers, volumes and pod logs, none of which outlive the node."""
        return self.root / "scratch"

    @property
    def authority(self) -> Path:
        return self.root / "pki" / "ca.crt"

    @property
    def token_key(self) -> Path:
        return self.root / "pki" / "service-account.key"

    @property
    def server(self) -> KeyPair:
        return KeyPair(self.root / "pki" / "server.crt", self.root / "pki" / "server.key")

    @property
    def admin(self) -> KeyPair:
        return KeyPair(self.root / "pki" / "admin.crt", self.root / "pki" / "admin.key")


# The state folder as the node sees it: short enough for socket paths, and free of spaces.
INNER_STATE = StateFolder(RUN_DIR / "state")


@dataclass(frozen=True)
class BootPlan:
    """The settings for one boot of the embedded node, such as its port, privileges and programs.

    They are chosen on the host, and saved for the node's first process to read.
    """

    port: int
    rootless: bool
    limits_gap: str | None
    in_systemd_scope: bool
    programs: dict[str, str]
    containerd_major: int
    allows_privileged: bool = False

    @property
    def enforces_limits(self) -> bool:
        return self.limits_gap is None

    def save(self, path: Path) -> None:
        write_private(path, json.dumps(asdict(self), indent=2))

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return the saved plan, or None if its file is missing or damaged."""
        try:
            return cls(**json.loads(path.read_text()))
        except (FileNotFoundError, ValueError, TypeError):
            return None
