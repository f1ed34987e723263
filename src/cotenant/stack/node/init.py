"""The node's first process: `python -m cotenant.stack.node.init STATE_FOLDER LISTENER_FD`.

As process 1 of the node, it starts the daemons, reaps orphans, and exits when a daemon dies.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from cotenant.common.errors import CotenantError
from cotenant.stack.node import api, cgroups, layout, namespaces, settings
from cotenant.stack.node.isolation import arrange_mounts, create_network, start_relay
from cotenant.stack.node.layout import BootPlan
from cotenant.stack.node.namespaces import Namespace, unshare
from cotenant.stack.node.programs import image_archive
from cotenant.stack.node.settings import kubeconfig_text
from cotenant.stack.processes import run_checked
from cotenant.stack.state import write_private

# Nothing is inherited: the caller's proxy or ETCD_* settings would misdirect the daemons.
_ENV = {"PATH": f"{layout.BIN_DIR}:{layout.SYSTEM_PATH}", "HOME": str(layout.RUN_DIR)}


class NodeDaemons:
    """The node's daemons, such as etcd and the kubelet, as children of this process."""

    def __init__(self, logs: Path, env: Mapping[str, str]) -> None:
        self._logs = logs
        self._env = env
        self._daemons: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}

    def start(self, command: Sequence[str]) -> None:
        name = command[0]
        self._logs.mkdir(exist_ok=True)
        with self._log(name).open("wb") as log:
            daemon = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        self._daemons[daemon.pid] = (name, daemon)

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Wait for `is_ready()`, or fail if a daemon exits. `LocalNode` enforces the timeout."""
        while not is_ready():
            for name, daemon in self._daemons.values():
                if daemon.poll() is not None:
                    raise self._exit_error(name, daemon.returncode)
            time.sleep(0.1)

    def watch(self) -> NoReturn:
        """Reap child processes until one of the node's daemons exits, and then raise an error.

        That takes the whole node down, since a partly working node would spoil measurements.
        """
        while True:
            pid, status = os.wait()
            if pid in self._daemons:
                raise self._exit_error(self._daemons[pid][0], os.waitstatus_to_exitcode(status))

    def _log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def _exit_error(self, name: str, code: int) -> CotenantError:
        lines = self._log(name).read_text(errors="replace").splitlines()[-8:]
        tail = "\n".join(line[:400] for line in lines)
        return CotenantError(f"{name} exited with {code}. The end of {self._log(name)}:\n{tail}")


def boot(state: layout.StateFolder, listener: socket.socket) -> NoReturn:
    """Set the node up and run its daemons. `listener` is the API's socket on the host."""
    plan = BootPlan.load(state.plan)
    if plan is None:
        raise CotenantError(f"{state.plan} is missing or damaged: start the node again")
    os.umask(0o022)  # Containers would otherwise inherit the caller's umask.
    _isolate(state, plan)
    _install_programs(plan)
    _write_settings(plan)
    create_network(_ENV)
    _run_daemons(state, plan, listener)


def _isolate(state: layout.StateFolder, plan: BootPlan) -> None:
    """Move this process into the node's own cgroups, namespaces and view of the file system."""
    if plan.enforces_limits:
        memberships = cgroups.join_new_cgroups(state, plan.in_systemd_scope)
    else:
        memberships = cgroups.own_memberships()
    if plan.rootless:
        namespaces.become_root_of_user_namespace()
    unshare(Namespace.CGROUP)
    if plan.enforces_limits and cgroups.cgroup_version() == 2:
        cgroups.make_room_for_pods(memberships[0].folder)
    namespaces.continue_as_init()
    socket.sethostname(layout.NODE_NAME)
    arrange_mounts(state, plan, memberships)


def _install_programs(plan: BootPlan) -> None:
    layout.BIN_DIR.mkdir()
    for name, path in plan.programs.items():
        (layout.BIN_DIR / name).symlink_to(path)
    settings.GPU_RUNC.write_text(settings.gpu_runc_text(plan))
    settings.GPU_RUNC.chmod(0o755)
    if plan.rootless:
        settings.ROOTLESS_RUNC.write_text(settings.rootless_runc_text(plan))
        settings.ROOTLESS_RUNC.chmod(0o755)


def _write_settings(plan: BootPlan) -> None:
    write_private(settings.KUBECONFIG, kubeconfig_text(layout.INNER_STATE, layout.API_PORT))
    write_private(settings.KUBELET_CONFIG, settings.kubelet_config_text(plan))
    write_private(settings.CONTAINERD_CONFIG, settings.containerd_config_text(plan))


def _run_daemons(state: layout.StateFolder, plan: BootPlan, listener: socket.socket) -> NoReturn:
    daemons = NodeDaemons(state.logs, _ENV)
    api_server = [*settings.API_SERVER, f"--allow-privileged={plan.allows_privileged}"]
    for command in (settings.ETCD, api_server, settings.CONTAINERD):
        daemons.start(command)

    archive = layout.INNER_STATE.scratch / "image.tar"
    archive.write_bytes(image_archive())
    daemons.wait_until(layout.CONTAINERD_SOCKET.exists)
    run_checked(settings.import_command(plan, archive), _ENV)

    with api.admin_client(layout.INNER_STATE, layout.API_PORT) as client:
        daemons.wait_until(lambda: api.is_serving(client))
        api.forget_last_boot(client)
    # The relay starts only now, so that no caller sees what the last boot left.
    start_relay(listener, layout.API_PORT)
    for command in (settings.KUBELET, settings.CONTROLLER_MANAGER, settings.SCHEDULER):
        daemons.start(command)
    daemons.watch()


if __name__ == "__main__":
    try:
        boot(layout.StateFolder(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])))
    except (CotenantError, OSError) as error:
        sys.exit(str(error))
