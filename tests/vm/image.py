"""Builds a disk with stock Debian and systemd. It has the host's release, to run its Python."""

import platform
import shlex
from pathlib import Path

from cotenant.stack.cache import cached_folder
from cotenant.stack.processes import run_checked
from tests.vm.tools import run_tool

PLAIN_USER = "alice"
PACKAGES = (
    *("linux-image-amd64", "systemd-sysv", "udev", "openssh-server", "e2fsprogs"),
    # These give a login its session and a per-user systemd.
    *("libpam-systemd", "dbus", "dbus-user-session"),
    # These are what the host's Python and the node need.
    *("python3", "iproute2", "ca-certificates"),
)
# Nothing here touches cgroups, delegation or user namespaces: those stay at Debian's defaults.
SET_UP = f"""
    useradd --create-home --shell /bin/bash {PLAIN_USER}
    echo debian >/etc/hostname
    echo '127.0.0.1 localhost debian' >/etc/hosts
    echo '/dev/vda / ext4 defaults 0 1' >/etc/fstab
    echo 'AuthorizedKeysFile /etc/ssh/key.pub' >/etc/ssh/sshd_config.d/key.conf
    printf '[Match]\\nType=ether\\n[Network]\\nDHCP=ipv4\\n' >/etc/systemd/network/host.network
    systemctl enable systemd-networkd
    systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service
"""
# The initrd gets only the drivers for QEMU's disk: unpacking all takes minutes in an emulator.
FEW_DRIVERS = """
    cd "$1" && mkdir -p etc/initramfs-tools/conf.d
    printf 'MODULES=list\\nCOMPRESS=gzip\\n' >etc/initramfs-tools/conf.d/few
    mkdir -p usr/share/initramfs-tools/modules.d
    printf 'virtio_pci\\nvirtio_blk\\next4\\n' >usr/share/initramfs-tools/modules.d/few
"""


def debian_mirror(release: str) -> str | None:
    """Return the URL from which the host's apt gets that release of Debian, if it has one."""
    query = ["--format", "$(REPO_URI)", "Origin: Debian", f"Codename: {release}"]
    return next(iter(run_checked(["apt-get", "indextargets", *query]).split()), None)


def debian_image() -> Path:
    """Return a cached folder with `disk`, `kernel`, `initrd` and the SSH `key` that logs in."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]

    def build(folder: Path) -> None:
        mirror = debian_mirror(release)
        assert mirror, f"apt knows no mirror of Debian {release}: run apt-get update"
        run_tool("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
        hooks = [
            f'chroot "$1" sh -ec {shlex.quote(SET_UP)}',
            f"upload {shlex.quote(str(folder / 'key.pub'))} /etc/ssh/key.pub",
            f"download /vmlinuz {shlex.quote(str(folder / 'kernel'))}",
            f"download /initrd.img {shlex.quote(str(folder / 'initrd'))}",
        ]
        disk = folder / "disk"
        run_tool(
            *("mmdebstrap", "--variant=apt", "--format=ext2", f"--include={','.join(PACKAGES)}"),
            f"--setup-hook={FEW_DRIVERS}",
            *(f"--customize-hook={hook}" for hook in hooks),
            *(release, disk, mirror),
        )
        run_tool("tune2fs", "-O", "extents,dir_index,has_journal", disk)
        run_tool("resize2fs", "-f", disk, "4G")

    recipe = f"{release} {PACKAGES} {SET_UP} {FEW_DRIVERS}"
    return cached_folder("vm-debian", recipe, f"Building a disk with Debian {release}", build)
