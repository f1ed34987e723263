"""A hook that lets runc work in a user namespace that maps only one user and one group.

It runs before every container starts, so it imports only the standard library.
"""

import contextlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any


def adapt(spec: dict[str, Any], keep_limits: bool) -> None:
    """Remove from an OCI spec the unmapped groups and, unless `keep_limits`, the cgroup."""
    spec["process"]["user"].pop("additionalGids", None)
    for mount in spec["mounts"]:
        options = mount.get("options", [])
        mount["options"] = [option for option in options if not option.startswith("gid=")]
    if keep_limits:
        return
    linux = spec["linux"]
    linux.pop("resources", None)
    linux.pop("cgroupsPath", None)
    # The container stays in the node's cgroups, so it gets the node's read-only view of them.
    linux["namespaces"] = [each for each in linux["namespaces"] if each["type"] != "cgroup"]
    for mount in spec["mounts"]:
        if mount.get("type") == "cgroup":
            options = ["rbind", "ro", "nosuid", "nodev", "noexec"]
            mount.update(type="bind", source="/sys/fs/cgroup", options=options)


def kill_all_rooted_in(rootfs: Path) -> None:
    """Kill a `hostPID` container's processes, which runc can find only if it has a cgroup.

    Survivors would hold its output open, and its pod could never be deleted.
    """
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "root").samefile(rootfs):
                os.kill(int(process.name), signal.SIGKILL)


def main(limits: str, *runc_arguments: str) -> None:
    """Prepare for the call of runc with these arguments, which creates or kills a container."""
    following = dict(itertools.pairwise(runc_arguments))
    if "--bundle" in following:
        file = Path(following["--bundle"], "config.json")
        spec = json.loads(file.read_bytes())
        adapt(spec, keep_limits=limits == "keep-limits")
        file.write_text(json.dumps(spec))
    elif runc_arguments[-1] == str(signal.SIGKILL.value):
        # containerd keeps runc's log in the bundle.
        kill_all_rooted_in(Path(following["--log"]).with_name("rootfs"))


if __name__ == "__main__":
    main(*sys.argv[1:])
