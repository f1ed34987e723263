from pathlib import Path

from cotenant.stack.node.cgroups import Membership, delegating_ancestor, parse_memberships

HYBRID_MOUNTS = """\
30 25 0:26 / /sys/fs/cgroup ro - tmpfs tmpfs ro,mode=755
31 30 0:27 / /sys/fs/cgroup/unified rw shared:5 - cgroup2 cgroup2 rw,nsdelegate
32 30 0:28 / /sys/fs/cgroup/systemd rw shared:6 - cgroup cgroup rw,xattr,name=systemd
33 30 0:29 / /sys/fs/cgroup/cpu,cpuacct rw shared:7 - cgroup cgroup rw,cpu,cpuacct
"""


def test_a_hybrid_host_uses_its_mounted_v1_hierarchies() -> None:
    cgroups = "3:rdma:/\n2:cpu,cpuacct:/a\n1:name=systemd:/b:c\n0::/b\n"

    assert parse_memberships(cgroups, HYBRID_MOUNTS, version=1) == [
        Membership(("cpu", "cpuacct"), Path("/sys/fs/cgroup/cpu,cpuacct/a")),
        Membership(("name=systemd",), Path("/sys/fs/cgroup/systemd/b:c")),
    ]


def test_a_container_sees_only_its_part_of_a_hierarchy() -> None:
    mounts = r"33 30 0:29 /jobs/a\040b /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"

    assert parse_memberships("4:memory:/jobs/a b/c", mounts, version=1) == [
        Membership(("memory",), Path("/sys/fs/cgroup/memory/c"))
    ]


def test_v2_has_one_hierarchy() -> None:
    mounts = "31 25 0:27 / /sys/fs/cgroup rw shared:5 - cgroup2 cgroup2 rw,nsdelegate"

    assert parse_memberships("1:net_cls:/\n0::/user.slice\n", mounts, version=2) == [
        Membership((), Path("/sys/fs/cgroup/user.slice"))
    ]


def test_the_nearest_ancestor_that_passes_on_every_needed_controller(tmp_path: Path) -> None:
    leaf = tmp_path / "slice" / "scope"
    leaf.mkdir(parents=True)
    (leaf / "cgroup.subtree_control").write_text("\n")
    (leaf.parent / "cgroup.subtree_control").write_text("memory pids\n")
    assert delegating_ancestor(leaf) is None

    (tmp_path / "cgroup.subtree_control").write_text("cpu io memory pids\n")
    assert delegating_ancestor(leaf) == tmp_path
