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
    """Edit a container's OCI spec so that runc can start it in a one-user namespace.

    It removes the groups that the namespace does not map and, unless `keep_limits`, the container's
    cgroup and resource limits.
    """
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
    """Kill every process whose root folder is `rootfs`, which means all of one container's.

    runc can find a `hostPID` container's processes only if it has a cgroup. Survivors would hold
    its output open, and its pod could never be deleted.
    """
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "root").samefile(rootfs):
                os.kill(int(process.name), signal.SIGKILL)


def main(limits: str, *runc_arguments: str) -> None:
    """Adapt the container's spec before `runc create`, or kill its processes before `runc kill`.

    `limits` is "keep-limits" or "drop-limits". Only a kill with SIGKILL is acted on.
    """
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
