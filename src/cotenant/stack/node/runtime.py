"""The settings of containerd and runc."""

import os
import shlex
import sys
from pathlib import Path

from cotenant.stack.node import gpu_runc, rootless_runc
from cotenant.stack.node.gpu_offer import RUNTIME_CLASS
from cotenant.stack.node.layout import (
    BIN_DIR,
    CONFIG_DIR,
    CONTAINERD_SOCKET,
    IMAGE,
    INNER_STATE,
    BootPlan,
)
from cotenant.stack.node.network import NETWORK_FILE

CONFIG_FILE = CONFIG_DIR / "containerd.toml"
ROOTLESS_RUNC = BIN_DIR / "rootless-runc"
GPU_RUNC = BIN_DIR / "gpu-runc"

COMMAND = ["containerd", f"--config={CONFIG_FILE}"]

# Copying a tiny image is cheap and, unlike overlayfs, works on any file system for any user.
_SNAPSHOTTER = "native"
_CREATE = '*" create --bundle "*'


def config_text(plan: BootPlan) -> str:
    """Return containerd's configuration, in format 2, which 1.6 and 1.7 read and 2 converts."""
    return f"""\
version = 2
root = "{INNER_STATE.scratch}/containerd"
state = "{CONTAINERD_SOCKET.parent}"
# These would write to /opt, or run what the host keeps there.
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]

[grpc]
address = "{CONTAINERD_SOCKET}"

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
stream_server_address = "127.0.0.1"
# Lowering an OOM score needs a capability that even root may lack.
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{BIN_DIR}"
conf_dir = "{NETWORK_FILE.parent}"

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "{_SNAPSHOTTER}"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
BinaryName = "{_runc(plan)}"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{RUNTIME_CLASS}]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{RUNTIME_CLASS}.options]
BinaryName = "{GPU_RUNC}"
"""


def gpu_runc_text(plan: BootPlan) -> str:
    """Return a script that stands in for runc, and adds the GPUs to each new container."""
    helper = _python_command(gpu_runc.__file__, str(INNER_STATE.gpu_offer))
    return _wrapper(_CREATE, helper, _runc(plan))


def rootless_runc_text(plan: BootPlan) -> str:
    """Return a script that stands in for runc, and calls `rootless_runc` first where needed."""
    limits = "keep-limits" if plan.enforces_limits else "drop-limits"
    calls = _CREATE
    # With a cgroup, runc finds every process itself. Starting Python would only use up the 10 s
    # in which containerd must clear an ended container, or else back off and try again.
    if not plan.enforces_limits:
        calls += ' | *" kill --all "*'
    return _wrapper(calls, _python_command(rootless_runc.__file__, limits), BIN_DIR / "runc")


def _runc(plan: BootPlan) -> Path:
    return ROOTLESS_RUNC if plan.rootless else BIN_DIR / "runc"


def _python_command(*words: str) -> str:
    command = shlex.join([sys.executable, "-I", "-S", *words])
    # The daemons inherit no environment, but some Pythons cannot start without this.
    libraries = os.environ.get("LD_LIBRARY_PATH")
    return f"LD_LIBRARY_PATH={shlex.quote(libraries)} {command}" if libraries else command


def _wrapper(calls: str, helper: str, runc: Path) -> str:
    """Return a script that runs `helper` if the arguments match `calls`, and then runs runc."""
    return f"""\
#!/bin/sh
case " $* " in
    {calls}) {helper} "$@" || exit ;;
esac
exec {runc} "$@"
"""


def import_command(plan: BootPlan, archive: Path) -> list[str]:
    """Return the command that loads an image archive into containerd."""
    # From version 2, ctr hands imports to a service that unpacks only for overlayfs.
    local = ["--local"] if plan.containerd_major >= 2 else []
    ctr = ["ctr", f"--address={CONTAINERD_SOCKET}", "--namespace=k8s.io"]
    return [*ctr, "images", "import", *local, f"--snapshotter={_SNAPSHOTTER}", str(archive)]
