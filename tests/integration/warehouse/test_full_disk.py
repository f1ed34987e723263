"""Commands on a full disk, without memory, or without a warehouse.

Each must print one line that names the place, and leave no partial or damaged file.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from benchmarks.made_up_exports import write_export
from benchmarks.made_up_run import store_run
from cotenant.benchmark.metrics import records
from cotenant.common.errors import NoRoomError
from cotenant.common.paths import bundled_dir
from cotenant.exchange.export import export_bundle
from cotenant.exchange.upgrade import migrate_external
from cotenant.stack.cache import cached_folder
from cotenant.stack.processes import run_checked
from cotenant.stack.state import WAREHOUSE_ROLE
from cotenant.warehouse.connection import engine_at
from tests.integration.conftest import warehouse_in
from tests.support.databases import new_database
from tests.support.stored_run import rows_at

EXAMPLES = bundled_dir() / "include/examples"
COMMAND = Path(sys.executable).with_name("cotenant")
long = partial(pytest.param, marks=pytest.mark.long)


@contextmanager
def small_disk(folder, size="4m"):
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder, leaving=4096):
    with (folder / "filler").open("wb") as file:
        free = os.statvfs(folder)
        os.posix_fallocate(file.fileno(), 0, free.f_bavail * free.f_frsize - leaving)


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != "filler")
    return {path: path.read_bytes() for path in found}


def assert_one_line(result, *words):
    code, _, messages = result
    before, _, error = messages.partition("error: ")
    assert (code in (1, 2), error.count("\n"), "Traceback" in before) == (True, 1, False), messages
    assert [each for each in map(str, words) if each not in error] == [], messages


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as folder:
        yield folder


@pytest.fixture(scope="module")
def run_id(state):
    return store_run(state.database_url(WAREHOUSE_ROLE), requests=300, points=1, samples=10)


@pytest.fixture(scope="module")
def bundle(state, run_id, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundle")
    assert export_bundle(engine_at(state.database_url(WAREHOUSE_ROLE)), run_id, out).problems == []
    return out


@pytest.fixture
def power_table(tmp_path):
    lines = (f"w{n},{n / 20},{50 + 5 * n + n % 3}\n" for n in range(20))
    (tmp_path / "power.csv").write_text("workload,sm,power_w\n" + "".join(lines))
    return tmp_path / "power.csv"


FIT = ("power", "fit", "--train", "power.csv", "--trainer", "linear")
PLACE = ("plan", "place", "--nodes", EXAMPLES / "nodes.csv", "--pods", EXAMPLES / "pods.csv")
BURST = ("plan", "burst", "--jobs", EXAMPLES / "jobs.csv", "--warmup-jobs", 20)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (("report", "--out"), "report.html"),
        (("selftest", "--out"), "check.pyz"),
        long((*FIT, "--out"), "model.json"),
        long((*PLACE, "--curves"), "curves.csv"),
        long((*BURST, "--report"), "burst.html"),
    ],
)
def test_a_failed_write_leaves_the_earlier_file_intact(
    cotenant, run_id, disk, power_table, monkeypatch, arguments, name
):
    monkeypatch.chdir(power_table.parent)
    code, _, messages = cotenant(*arguments, disk / name)
    assert code == 0, messages
    before = files_in(disk)
    fill(disk, leaving=0)
    assert_one_line(cotenant(*arguments, disk / name), disk / name, "No space left")
    assert files_in(disk) == before


@pytest.mark.parametrize("leaving", [2**15, long(0), long(2**19)])
@pytest.mark.parametrize("command", ["export", "backup"])
def test_a_failed_write_leaves_no_partial_folder(cotenant, run_id, disk, command, leaving):
    fill(disk, leaving)
    assert_one_line(cotenant(command, "--out", disk / "new/out"), disk / "new/out", "No space left")
    assert [path.name for path in disk.iterdir()] == ["filler"]


def test_a_bundle_can_be_written_to_a_mount_point(cotenant, run_id, disk):
    assert [cotenant("export", "--out", disk)[0], cotenant("verify", disk)[0]] == [0, 0]


@pytest.mark.parametrize("source", ["bundle", long("exports"), long("backup")])
def test_a_full_artifact_store_takes_nothing_until_it_has_room(
    cotenant, state, bundle, disk, tmp_path, monkeypatch, source
):
    arguments = ("import", bundle)
    if source == "exports":
        write_export(tmp_path / "tenant", 300, seed=1)
        arguments = ("import", tmp_path / "tenant")
    elif source == "backup":
        assert cotenant("backup", "--out", tmp_path / "backup")[0] == 0
        arguments = ("restore", tmp_path / "backup")
    migrate_external(url := new_database(state), [])
    monkeypatch.setenv("COTENANT_WAREHOUSE_URL", url)
    monkeypatch.setenv("COTENANT_HOME", str(disk))
    fill(disk, leaving=2**18)
    assert_one_line(cotenant(*arguments), disk / "artifacts", "No space left")
    assert (files_in(disk), rows_at(url)("SELECT * FROM store.runs")) == ({}, [])
    (disk / "filler").unlink()
    assert cotenant(*arguments)[0] == 0
    assert rows_at(url)("SELECT count(*) FROM store.requests") == [{"count": 300}]


def test_a_full_temporary_folder_is_not_blamed_on_the_bundle(cotenant, bundle, disk, monkeypatch):
    monkeypatch.setattr(records, "_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    fill(disk)
    assert_one_line(cotenant("verify", bundle), disk, "No space left", "TMPDIR")


def test_a_download_that_does_not_fit_is_removed(disk, monkeypatch):
    def build(folder):
        run_checked(["dd", "if=/dev/zero", f"of={folder}/weights", "bs=1M", "count=9"])

    monkeypatch.setenv("XDG_CACHE_HOME", str(disk))
    with pytest.raises(NoRoomError, match=f"^.*{disk}.*No space left.*$"):
        cached_folder("model", "", "Downloading", build)
    assert not any(files_in(disk).values())


@pytest.mark.parametrize(
    "arguments", [["modes", "--format=csv"], long(["modes"]), long(["--help"])]
)
def test_standard_output_is_full(arguments):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([COMMAND, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert_one_line((done.returncode, "", done.stderr), "standard output", "No space left")


def test_memory_runs_out(bundle):
    script = """
import resource, psutil
import cotenant.cli.exchange
from cotenant.cli.main import main
used = psutil.Process().memory_info().vms
resource.setrlimit(resource.RLIMIT_AS, (used + 2**20, used + 2**20))
main()"""
    command = [sys.executable, "-c", script, "verify", bundle]
    done = subprocess.run(command, capture_output=True, text=True)
    assert_one_line((done.returncode, "", done.stderr), "Out of memory")


def test_the_warehouse_is_down(cotenant, bundle, tmp_path, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        monkeypatch.setenv("COTENANT_WAREHOUSE_URL", f"postgresql://me@127.0.0.1:{port}/results")
        monkeypatch.chdir(tmp_path)
        for arguments in (
            *(("sql", "SELECT 1"), ("report",), ("history",), ("migrate",), ("import", bundle)),
            *(("export", "--out", "new"), ("backup", "--out", "new")),
        ):
            assert_one_line(cotenant(*arguments), port, "Connection refused")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("leaving", [0, long(2**19)])
def test_the_warehouses_own_disk_is_full(cotenant, bundle, unused_home, tmp_path, leaving):
    write_export(tmp_path / "tenant", 3000, seed=1)
    with small_disk(tmp_path / "home/postgres", "200m") as disk:
        subprocess.run(["cp", "-a", f"{unused_home}/.", disk.parent], check=True)
        with warehouse_in(disk.parent):
            assert cotenant("import", "hami-a100")[0] == 0
            count = ("sql", "SELECT count(*) FROM results.points", "--format=csv")
            before = cotenant(*count)[1]
            fill(disk, leaving)
            for source in (tmp_path / "tenant", bundle)[: 1 if leaving else 2]:
                assert_one_line(cotenant("import", source), disk, "is full")
            (disk / "filler").unlink()
            assert cotenant(*count)[1] == before
            assert cotenant("import", tmp_path / "tenant")[0] == 0


@pytest.mark.long
def test_a_new_home_has_no_room_for_a_warehouse(cotenant, disk, monkeypatch):
    monkeypatch.setenv("COTENANT_HOME", str(disk))
    assert_one_line(cotenant("import", "hami-a100"), disk, "No space left")


@pytest.mark.long
def test_a_restore_that_fills_the_warehouses_disk_can_be_repeated(
    cotenant, run_id, unused_home, tmp_path
):
    backup = tmp_path / "backup"
    assert cotenant("backup", "--out", backup)[0] == 0
    with small_disk(tmp_path / "home/postgres", "200m") as disk:
        subprocess.run(["cp", "-a", f"{unused_home}/.", disk.parent], check=True)
        with warehouse_in(disk.parent):
            fill(disk, 2**17)
            assert_one_line(cotenant("restore", backup), disk, "is full")
            assert files_in(disk.parent / "artifacts") == {}
            (disk / "filler").unlink()
            code, _, messages = cotenant("restore", backup)
            assert code == 0, messages
            assert "300" in cotenant("sql", "SELECT count(*) FROM results.requests")[1]
