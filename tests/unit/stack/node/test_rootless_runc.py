import json
from pathlib import Path
from typing import Any

from cotenant.stack.node.rootless_runc import main


def adapted(bundle: Path, limits: str) -> dict[str, Any]:
    spec = {
        "process": {"user": {"uid": 0, "additionalGids": [0]}},
        "mounts": [{"type": "devpts", "options": ["nosuid", "gid=5"]}, {"type": "cgroup"}],
        "linux": {
            "resources": {"cpu": {"quota": 25000}},
            "cgroupsPath": "/kubepods/a",
            "namespaces": [{"type": "pid"}, {"type": "cgroup"}],
        },
    }
    (bundle / "config.json").write_text(json.dumps(spec))
    main(limits, "--log", f"{bundle}/log.json", "create", "--bundle", str(bundle), "a")
    return json.loads((bundle / "config.json").read_text())


def test_with_a_delegated_cgroup_only_unmapped_groups_are_removed(tmp_path: Path) -> None:
    spec = adapted(tmp_path, "keep-limits")

    assert spec["process"]["user"] == {"uid": 0}
    assert spec["mounts"][0]["options"] == ["nosuid"]
    assert spec["linux"]["resources"] == {"cpu": {"quota": 25000}}


def test_without_a_delegated_cgroup_the_container_shares_the_nodes(tmp_path: Path) -> None:
    spec = adapted(tmp_path, "drop-limits")

    assert spec["linux"] == {"namespaces": [{"type": "pid"}]}
    assert spec["mounts"][1]["source"] == "/sys/fs/cgroup"
    assert "ro" in spec["mounts"][1]["options"]
