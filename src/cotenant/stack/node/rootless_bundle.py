"""Adapts a container's OCI bundle to a user namespace that maps one user and one group.

It runs before every container starts, so it imports only the standard library.
"""

import json
import sys
from pathlib import Path
from typing import Any


def adapt(spec: dict[str, Any], keep_limits: bool) -> None:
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


def main(limits: str, bundle: str) -> None:
    file = Path(bundle, "config.json")
    spec = json.loads(file.read_bytes())
    adapt(spec, keep_limits=limits == "keep-limits")
    file.write_text(json.dumps(spec))


if __name__ == "__main__":
    main(*sys.argv[1:])
