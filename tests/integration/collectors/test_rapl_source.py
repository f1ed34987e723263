"""The RAPL source, on a made-up sysfs tree that follows the kernel's powercap documentation."""

import itertools
import json
from pathlib import Path

import pytest
import rapl_source
from collector import SOURCES, Collector
from pod_server import Outbox
from sources import Missing

from cotenant.benchmark.metrics.pod_output import parse_samples
from cotenant.config.site import SiteMeters
from cotenant.power.record.node_meters import RAPL_SOURCE, rapl_meters, with_rapl

RANGE_UJ = 262_143_328_850
ZONES = {
    "intel-rapl/intel-rapl:0": "package-0",
    "intel-rapl/intel-rapl:0/intel-rapl:0:0": "core",
    "intel-rapl/intel-rapl:0/intel-rapl:0:1": "uncore",
    "intel-rapl/intel-rapl:0/intel-rapl:0:2": "dram",
    "intel-rapl/intel-rapl:1": "package-1-die-0",
    "intel-rapl/intel-rapl:1/intel-rapl:1:0": "dram",
    "intel-rapl/intel-rapl:2": "psys",
    "intel-rapl-mmio/intel-rapl-mmio:0": "package-0",
}
SOCKET_0 = "intel-rapl/intel-rapl:0"


class Tree:
    def __init__(self, root):
        self.root, self.now_s = root, 0.0
        for zone, name in ZONES.items():
            (root / zone).mkdir(parents=True)
            (root / zone / "name").write_text(f"{name}\n")
            (root / zone / "max_energy_range_uj").write_text(f"{RANGE_UJ}\n")
            self.set(zone, 5_000_000)

    def set(self, zone, microjoules):
        (self.root / zone / "energy_uj").write_text(f"{microjoules}\n")

    def run(self, seconds, watts=10, zones=ZONES):
        self.now_s += seconds
        for zone in zones:
            before = int((self.root / zone / "energy_uj").read_text())
            self.set(zone, (before + round(watts * seconds * 1e6)) % RANGE_UJ)

    def source(self, vendor="GenuineIntel"):
        (cpuinfo := self.root / "cpuinfo").write_text(f"vendor_id\t: {vendor}\n")
        return SOURCES["rapl"]("host", str(self.root), lambda: self.now_s, cpuinfo)


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "powercap")


def package_j(source):
    [reading] = source.sample()
    return reading.values["rapl_package_j"]


def test_sockets_are_added_up_and_the_mmio_copy_is_not(tree, tmp_path):
    source = tree.source()
    collector = Collector([source], Outbox(tmp_path))
    for _ in range(3):
        collector.sample(source)
        tree.run(1)
    [batch] = collector.seal({})["files"]
    meters = rapl_meters(parse_samples((tmp_path / batch["name"]).read_bytes(), "samples"))
    assert {each.name: list(each.values) for each in meters} == {
        "package": [20, 40],
        "core": [10, 20],
        "uncore": [10, 20],
        "dram": [20, 40],
        "psys": [10, 20],
    }
    assert all(each.is_counter and each.source == "rapl" for each in meters)


def test_amds_core_is_left_out_since_it_counts_a_single_core(tree):
    [reading] = tree.source("AuthenticAMD").sample()
    assert "rapl_package_j" in reading.values
    assert "rapl_core_j" not in reading.values


def test_a_counter_that_wraps_loses_no_energy(tree):
    tree.set(SOCKET_0, RANGE_UJ - 150_000_000)
    source = tree.source()
    package_j(source)
    totals = []
    for _ in range(3):
        tree.run(1, watts=100)
        totals.append(package_j(source))
    assert totals == [200, 400, 600]


@pytest.mark.parametrize("breaks", [lambda t: t.set(SOCKET_0, 0), lambda t: t.run(600)])
def test_a_reset_or_a_long_gap_starts_the_count_again(tree, breaks):
    source = tree.source()
    package_j(source)
    tree.run(1)
    assert package_j(source) == 20
    tree.run(1)
    breaks(tree)
    assert package_j(source) == 0
    tree.run(1)
    assert package_j(source) == 20


def test_one_unreadable_socket_makes_the_sum_missing_until_it_is_back(tree):
    source = tree.source()
    package_j(source)
    tree.set(SOCKET_0, "")
    assert isinstance(package_j(source), Missing)
    tree.set(SOCKET_0, 5_000_000)
    tree.run(2)
    assert package_j(source) == 40


def test_it_describes_only_the_components_that_move(tree, monkeypatch):
    moving = itertools.islice(ZONES, 2)
    monkeypatch.setattr(rapl_source.time, "sleep", lambda s: tree.run(s, zones=moving))
    assert tree.source().describe() == {"rapl": "package, core"}


def test_counters_that_stand_still_are_no_meter(tree):
    source = tree.source()
    [(key, reason)] = source.describe().items()
    assert (key, "package" in reason, "does not move" in reason) == ("rapl_missing", True, True)
    assert [type(package_j(source)) for _ in range(2)] == [Missing, Missing]


def test_root_only_files_are_named_as_the_cause(tree, monkeypatch):
    read_text = Path.read_text

    def as_plain_user(path):
        if path.name == "energy_uj":
            raise PermissionError
        return read_text(path)

    monkeypatch.setattr(Path, "read_text", as_plain_user)
    assert "only root may read" in tree.source().describe()["rapl_missing"]


def test_a_node_without_powercap_says_so_and_yields_nothing(tmp_path):
    source = SOURCES["rapl"]("host", str(tmp_path / "absent"))
    assert "no RAPL counters" in source.describe()["rapl_missing"]
    assert list(source.sample()) == []


def test_the_pod_reads_powercap_away_from_the_masked_path_and_cannot_write_it():
    pod = with_rapl({"spec": {"containers": [{}]}}, SiteMeters())
    [mount], [volume] = pod["spec"]["containers"][0]["volumeMounts"], pod["spec"]["volumes"]
    assert mount["readOnly"]
    assert volume["hostPath"]["path"] == "/sys/devices/virtual"
    assert RAPL_SOURCE["rapl"]["powercap"] == f"{mount['mountPath']}/powercap"
    assert "/sys" not in json.dumps(mount)
