"""Boots the Debian disk under QEMU, and runs commands in it over SSH.

The guest reaches no network, and its SSH port is on the host's loopback. It sees the host's
Python, this checkout and the cache folder at their own paths, through read-only shares.
"""

import shlex
import subprocess
import sys
import time
from pathlib import Path

from cotenant.common.paths import bundled_dir, cache_dir
from cotenant.stack.processes import free_port
from tests.vm.tools import run_tool, tools_environment, tools_folder

_QEMU = ["qemu-system-x86_64", "-nodefaults", "-no-user-config", "-display", "none"]
_KVM = ["-accel", "kvm", "-cpu", "host"]
_EMULATED = ["-accel", "tcg", "-cpu", "Westmere", "-machine", "hpet=off"]
_KERNEL_ARGUMENTS = "root=/dev/vda console=ttyS0 mitigations=off"
# The guest is told that its processor runs at 24 GHz, which slows its clock about 8 times.
# Otherwise the slow emulator would exceed the time limits in Kubernetes and in the tests.
_SLOW_CLOCK = "tsc_early_khz=24000000 tsc=reliable clocksource=tsc no_timer_check"
_BOOT_LIMIT_S = 1800
_COMMAND_LIMIT_S = 4 * 3600

# What the guest writes to a share lands on its own disk.
_MOUNT_SHARE = """
    tag=$1 folder=$2 layers=/srv/$1
    mkdir -p "$folder" $layers/host $layers/written $layers/work
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 $tag $layers/host
    mount -t overlay -o lowerdir=$layers/host,upperdir=$layers/written,workdir=$layers/work \\
        overlay "$folder"
    while [ "$folder" != / ]; do chmod a+rx "$folder"; folder=$(dirname "$folder"); done
"""


def shared_folders() -> list[Path]:
    """Return the host folders that the guest mounts: Python, the checkout and the cache."""
    wanted = {Path(each).resolve() for each in (sys.base_prefix, sys.prefix, bundled_dir())}
    wanted.add(cache_dir())
    # The guest has the distribution's Python of its own.
    return sorted(each for each in wanted - {Path("/usr")} if wanted.isdisjoint(each.parents))


class Machine:
    def __init__(self, image: Path, folder: Path) -> None:
        self._image, self._folder = image, folder
        self._port = free_port()
        self._qemu: subprocess.Popen[bytes] | None = None
        run_tool("cp", "--sparse=always", image / "disk", folder / "disk")

    def boot(self) -> None:
        with (self._folder / "console").open("ab") as console:
            self._qemu = subprocess.Popen(
                self._command_line(),
                env=tools_environment(),
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        deadline = time.monotonic() + _BOOT_LIMIT_S
        # Until the boot has ended, only root may log in.
        while self._ssh("root", "test ! -e /run/nologin").returncode:
            alive = self._qemu.poll() is None and time.monotonic() < deadline
            assert alive, (self._folder / "console").read_text(errors="replace")[-3000:]
            time.sleep(2)
        for index, folder in enumerate(shared_folders()):
            self.run("root", "sh", "-ec", _MOUNT_SHARE, "sh", f"share{index}", folder)
        self.run("root", "sh", "-ec", 'chmod a+w "$1" "$1"/*.lock', "sh", cache_dir())

    def cut_power(self) -> None:
        """Kill the virtual machine. Whatever the guest has not yet written to its disk is lost."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()

    def discard(self) -> None:
        self.cut_power()
        (self._folder / "disk").unlink()

    def run(self, user: str, *command: str | Path) -> str:
        """Run a command as `user` in a new login session, and return its output."""
        done = self._ssh(user, shlex.join(map(str, command)))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, user: str, *arguments: str, **variables: str) -> str:
        variables["XDG_CACHE_HOME"] = str(cache_dir().parent)
        settings = [f"--chdir={bundled_dir()}", *map("=".join, variables.items())]
        return self.run(user, "env", *settings, sys.executable, *arguments)

    def _ssh(self, user: str, command: str) -> subprocess.CompletedProcess[str]:
        settings = {
            "BatchMode": "yes",
            "IdentityAgent": "none",
            "IdentityFile": f'"{self._image / "key"}"',
            "StrictHostKeyChecking": "accept-new",
            "UserKnownHostsFile": f'"{self._folder / "known_hosts"}"',
            "ConnectTimeout": 60,
            "Port": self._port,
        }
        options = [f"-o{name}={value}" for name, value in settings.items()]
        return subprocess.run(
            ["ssh", "-F", "none", *options, f"{user}@127.0.0.1", command],
            env=tools_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_COMMAND_LIMIT_S,
        )

    def _command_line(self) -> list[str]:
        shares = [
            f"local,path={_option(folder)},mount_tag=share{index},readonly=on,"
            "security_model=none,multidevs=remap"
            for index, folder in enumerate(shared_folders())
        ]
        network = f"user,id=host,restrict=on,hostfwd=tcp:127.0.0.1:{self._port}-:22"
        processor, clock = (_KVM, "") if _has_kvm() else (_EMULATED, _SLOW_CLOCK)
        return [
            *_qemu(),
            *processor,
            *("-smp", "2", "-m", "4G", "-serial", "stdio"),
            *("-kernel", str(self._image / "kernel"), "-initrd", str(self._image / "initrd")),
            *("-append", f"{_KERNEL_ARGUMENTS} {clock}"),
            # The host need not sync, since only the guest loses its power.
            *("-drive", f"file={_option(self._folder / 'disk')},format=raw,if=virtio,cache=unsafe"),
            *("-netdev", network, "-device", "virtio-net-pci,netdev=host,romfile="),
            *("-device", "virtio-rng-pci"),
            *(word for share in shares for word in ("-virtfs", share)),
        ]


def _qemu() -> list[str]:
    firmware = [str(tools_folder() / "usr/share" / name) for name in ("qemu", "seabios")]
    return [*_QEMU, *(word for folder in firmware for word in ("-L", folder))]


def _has_kvm() -> bool:
    # Without hardware virtualisation, any KVM that is present can boot only special kernels.
    if {"vmx", "svm"}.isdisjoint(Path("/proc/cpuinfo").read_text().split()):
        return False
    trial = [*_qemu(), *_KVM, "-S", "-monitor", "stdio"]
    done = subprocess.run(trial, env=tools_environment(), input=b"quit\n", capture_output=True)
    return done.returncode == 0


def _option(path: Path) -> str:
    """Escape a path for use in a QEMU option."""
    return str(path).replace(",", ",,")
