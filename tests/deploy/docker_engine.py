"""A real Docker engine that runs without being installed and without changing the host.

It runs from the distribution's unpacked packages, in separate namespaces and cgroups like the
embedded node's. Its network has no route to the outside, and its firewall rules end with it. Only
its images are saved, in the cache folder, so that later builds are quick.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
from filelock import FileLock

from cotenant.common.paths import bundled_dir
from cotenant.stack.cache import cached_folder, conda_environment, distribution, unpack_packages
from cotenant.stack.node import cgroups, namespaces
from cotenant.stack.node.host import choose_privileges, scope_command
from cotenant.stack.node.isolation import arrange_mounts
from cotenant.stack.node.layout import SYSTEM_PATH, StateFolder
from cotenant.stack.node.namespaces import Namespace, mount, unshare
from cotenant.stack.processes import Daemon, run_checked

IPTABLES = "usr/sbin/xtables-nft-multi"


def engine_packages():
    def unpack(folder):
        packages = ["docker.io", "containerd", "runc", "tini", "iptables"]
        unpack_packages(packages, folder, with_dependencies=True)

    return cached_folder("docker-engine", distribution(), "Unpacking Docker's engine", unpack)


def iptables_environment(packages):
    [extensions] = packages.glob("usr/lib/*/xtables")
    return {"LD_LIBRARY_PATH": str(extensions.parent), "XTABLES_LIBDIR": str(extensions)}


def client_programs():
    # Without Buildx, Compose uses the engine's classic builder. conda-forge's Buildx reports no
    # version, so Compose refuses it.
    packages = ["docker-cli=29.5.2", "docker-compose=5.5.1"]
    return conda_environment("docker-client", packages) / "bin"


class DockerEngine:
    def __init__(self, folder):
        self.state, self.daemon = StateFolder(folder), Daemon("dockerd", folder)
        self.packages, client = engine_packages(), client_programs()
        self.data = cached_folder("docker-data", distribution(), "Making room for images", id)
        (folder / "client").mkdir(parents=True, exist_ok=True)
        settings = {"cliPluginsExtraDirs": [str(client)]}
        (folder / "client/config.json").write_text(json.dumps(settings))
        self.client_environment = {
            "PATH": f"{client}{os.pathsep}{os.defpath}",
            "DOCKER_CONFIG": str(folder / "client"),
            "DOCKER_HOST": f"unix://{folder}/docker.sock",
        }

    def docker(self, *arguments, stdin=subprocess.DEVNULL):
        done = self._call(*arguments, stdin=stdin)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextlib.contextmanager
    def running(self):
        """Start the engine, and move the calling thread into its network for the block.

        Published ports are then on that thread's loopback, and on that of what it starts.
        """
        scope = scope_command(rootless=False) if choose_privileges().in_systemd_scope else []
        folders = [self.state.root, self.packages, self.data]
        with FileLock(self.data / "in-use.lock"), contextlib.ExitStack() as undo:
            undo.callback(cgroups.remove_cgroups, self.state)
            undo.callback(self.daemon.stop, signal.SIGKILL)
            command = [*scope, sys.executable, "-m", __name__, *folders, str(len(scope))]
            self.daemon.start(command, {"PATH": SYSTEM_PATH, "PYTHONPATH": str(bundled_dir())})
            self.daemon.wait_until(lambda: self._call("info").returncode == 0, 300)
            [init] = psutil.Process(self.daemon.pid()).children()
            undo.callback(self._shut_down, init)
            self._remove_all_but_images()  # A test that was killed may have left containers.
            undo.enter_context(network_of(init.pid))
            yield self

    def process_of(self, container):
        """Return the first process of a container, as the host sees it."""
        container_id = self.docker("inspect", "--format", "{{.Id}}", container).strip()
        [shim] = [
            each
            for each in psutil.Process(self.daemon.pid()).children(recursive=True)
            if each.is_running() and "shim" in each.name() and container_id in each.cmdline()
        ]
        return min(shim.children(), key=psutil.Process.create_time)

    def _shut_down(self, init):
        self._remove_all_but_images()
        self.docker("image", "prune", "--force")
        init.terminate()
        self.daemon.stop(first_signal=0, grace_s=60)

    def _remove_all_but_images(self):
        for kind, listing in (("container", ["--all"]), ("volume", [])):
            if found := self.docker(kind, "ls", "--quiet", *listing).split():
                self.docker(kind, "rm", "--force", *found)
        self.docker("network", "prune", "--force")

    def _call(self, *arguments, stdin=subprocess.DEVNULL):
        return subprocess.run(
            ["docker", *arguments],
            env=self.client_environment,
            stdin=stdin,
            capture_output=True,
            text=True,
            timeout=3600,
        )


@contextlib.contextmanager
def network_of(pid):
    """Move the calling thread into the network namespace of process `pid` for the block."""

    def enter(namespace):
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), Namespace.NETWORK) != 0:
            raise OSError(ctypes.get_errno(), "setns")

    with (
        Path("/proc/thread-self/ns/net").open() as own,
        Path(f"/proc/{pid}/ns/net").open() as target,
    ):
        enter(target)
        try:
            yield
        finally:
            enter(own)


def isolate(state, in_systemd_scope):
    """Move this process into new cgroups and namespaces, with private /etc and /opt."""
    memberships = cgroups.join_new_cgroups(state, in_systemd_scope)
    unshare(Namespace.CGROUP)
    if cgroups.cgroup_version() == 2:
        cgroups.make_room_for_pods(memberships[0].folder)
    namespaces.continue_as_init()
    arrange_mounts(state, SimpleNamespace(rootless=False, enforces_limits=True), memberships)
    # Whatever its settings, the engine writes to /etc/docker and /opt/containerd.
    for folder in ("etc", "opt"):
        upper, work = (Path("/run/cotenant", f"{folder}-{part}") for part in ("upper", "work"))
        upper.mkdir()
        work.mkdir()
        options = f"lowerdir=/{folder},upperdir={upper},workdir={work}"
        mount("overlay", f"/{folder}", kind="overlay", options=options)
    run_checked(["ip", "link", "set", "lo", "up"])


def exec_engine(folder, packages, data, in_systemd_scope):
    """Isolate this process and replace it with dockerd."""
    os.umask(0o022)
    isolate(StateFolder(folder), in_systemd_scope)
    programs, settings = Path("/run/cotenant/bin"), Path("/run/cotenant/daemon.json")
    programs.mkdir()
    (programs / "iptables").symlink_to(packages / IPTABLES)
    (programs / "modprobe").symlink_to("/bin/true")
    settings.write_text("{}")
    environment = iptables_environment(packages) | {
        "PATH": f"{programs}:{packages}/usr/bin:{packages}/usr/sbin:{SYSTEM_PATH}",
        "container": "cotenant",  # The engine then loads no AppArmor profile into the kernel.
    }
    command = ["tini-static", "--", "dockerd", f"--config-file={settings}"]
    command += [f"--data-root={data}/docker", f"--host=unix://{folder}/docker.sock"]
    os.execvpe(command[0], [*command, "--exec-opt=native.cgroupdriver=cgroupfs"], environment)


if __name__ == "__main__":
    exec_engine(*map(Path, sys.argv[1:4]), in_systemd_scope=sys.argv[4] != "0")
