"""Each step of the first set-up is killed halfway, and must succeed at the next try."""

import filecmp
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psycopg
import pytest

from cotenant.common.errors import InputError
from cotenant.common.paths import cache_dir
from cotenant.stack.airflow.services import airflow_environment, migrate_airflow, needs_migration
from cotenant.stack.cache import cached_folder, can_unpack_package, conda_environment
from cotenant.stack.lifecycle import start_warehouse
from cotenant.stack.pod_software import MODEL_FILE, obtain_pod_software, stress_ng
from cotenant.stack.postgres import postgres_programs, stop_postgres
from cotenant.stack.processes import run_checked
from cotenant.stack.state import AIRFLOW_ROLE, ANALYST_ROLE, StackState
from tests.support.installations import CHECKOUT
from tests.support.real_stack import eventually
from tests.support.stored_run import rows_at


def kill(command, when, alone=False, **options):
    """Kills it with all its children, as a power cut would, or `alone`, as the OOM killer would."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            eventually(lambda: process.poll() is not None or when(), pause_s=0.02)
            assert process.poll() is None, "it ended before it could be interrupted"
        finally:
            with suppress(ProcessLookupError):
                (os.kill if alone else os.killpg)(process.pid, signal.SIGKILL)


def calling(function, *arguments):
    name = function.__name__
    code = f"from {function.__module__} import {name}; {name}(*{arguments!r})"
    return [sys.executable, "-c", code]


def appears(folder, pattern):
    def has_appeared():
        with suppress(FileNotFoundError):
            return any(path.stat().st_size for path in folder.glob(pattern))

    return has_appeared


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    yield cache_dir()
    shutil.rmtree(tmp_path / "my cache", ignore_errors=True)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("COTENANT_HOME", str(tmp_path / "my home"))
    postgres_programs()
    yield tmp_path / "my home"
    stop_postgres()


def test_a_cache_that_cannot_be_written_is_named(cache):
    cache.parent.write_text("a file")
    with pytest.raises(InputError, match=r"Cannot keep downloads in .*my cache.*XDG_CACHE_HOME"):
        cached_folder("thing", "1", "Building", print)


def test_the_creation_of_the_databases(home):
    StackState(postgres_port=0).save()
    start = "from cotenant.stack import postgres as p; p.start_postgres(p.StackState.load())"
    kill([sys.executable, "-c", start], appears(home, "postgres/*/global/pg_control"), alone=True)
    assert not (home / "postgres/data").exists()

    start_warehouse(state := StackState.load())
    assert rows_at(state.database_url(ANALYST_ROLE))("SELECT * FROM results.points") == []
    assert not (home / "postgres/password").exists()


@pytest.mark.long
def test_airflows_migration(home):
    start_warehouse(state := StackState(postgres_port=0))
    env = airflow_environment(state, home / "kubeconfig")
    migrate = [sys.executable, "-m", "airflow", "db", "migrate"]
    with psycopg.connect(state.database_url(AIRFLOW_ROLE), autocommit=True) as database:
        for sign in (
            "SELECT FROM pg_stat_activity WHERE query ~ '^\\s*CREATE (TABLE|INDEX)'",
            "SELECT FROM pg_tables WHERE tablename = 'task_instance'",
        ):
            kill(migrate, lambda sign=sign: database.execute(sign).rowcount, env=env)
            assert needs_migration(state)

        migrate_airflow(state, env)
        assert not needs_migration(state)
        assert database.execute("SELECT pool FROM slot_pool").fetchall() == [("default_pool",)]
        assert database.execute("SELECT FROM alembic_version").rowcount == 1
        assert database.execute("SELECT FROM log_template").rowcount


@pytest.mark.long
def test_an_environment_from_conda_forge(cache):
    wanted = ("postgres", ["postgresql=18.6"])
    for sign in ("conda/index/**/*.*", "conda/packages/*/lib/*", "postgres-*/lib/*"):
        kill(calling(conda_environment, *wanted), appears(cache, sign))
        assert not list(cache.glob("*/.complete"))

    prefix = conda_environment(*wanted)
    assert "18.6" in run_checked([prefix / "bin/postgres", "--version"])
    listed = [json.loads(record.read_text()) for record in prefix.glob("conda-meta/*.json")]
    files = [file for package in listed for file in package["paths_data"]["paths"]]
    unchanged = [f for f in files if f["path_type"] == "hardlink" and "prefix_placeholder" not in f]
    assert len(unchanged) > 1000
    for file in unchanged:
        assert hashlib.sha256((prefix / file["_path"]).read_bytes()).hexdigest() == file["sha256"]


@pytest.mark.long
@pytest.mark.skipif(not can_unpack_package(), reason="there is no apt")
def test_the_distributions_packages(cache):
    for sign in ("*/apt-*/lists/partial/*", "*/apt-*/archives/**/*.deb"):
        kill(calling(stress_ng), appears(cache, sign))
        assert not list(cache.glob("*/.complete"))

    assert "version" in run_checked([stress_ng(), "--version"])
    assert not list(cache.glob("*/apt-*"))


@pytest.mark.long
def test_aiperf_and_the_models_download_and_conversion(request):
    whole, shared = obtain_pod_software(), cache_dir()
    cache = request.getfixturevalue("cache")
    cache.mkdir(parents=True)
    for folder in (*shared.glob("llama.cpp-*/"), *shared.glob("python-*/")):
        (cache / folder.name).symlink_to(folder)
    for sign in (
        "aiperf-*/lib/*/site-packages/*.dist-info/RECORD",
        "hub/*/blobs/*.incomplete",
        f"*/{MODEL_FILE}",
    ):
        kill(calling(obtain_pod_software), appears(cache, sign), alone=True)
        assert not list(cache.glob(f"{whole.model_folder.name}/.complete"))

    mended = obtain_pod_software()
    assert mended.model_folder.is_relative_to(cache)
    assert filecmp.cmp(mended.model_folder / MODEL_FILE, whole.model_folder / MODEL_FILE, False)
    assert not list(cache.glob("hub/**/*.incomplete"))
    run_checked([mended.python.with_name("aiperf"), "--version"])


@pytest.mark.long
def test_the_run_scripts_environment(tmp_path):
    """On a project that has one small dependency, and a command that uses it."""
    root = tmp_path / "my checkout"
    root.mkdir()
    shutil.copy(CHECKOUT / "run", root)
    pins = (CHECKOUT / "requirements.txt").read_text().splitlines(keepends=True)
    (root / "requirements.txt").write_text(
        "".join(pin for pin in pins if pin.startswith(("uv==", "pygments==")))
    )
    (root / "pyproject.toml").write_text(
        '[project]\nname = "cotenant"\nversion = "1"\nscripts.cotenant = "pygments.cmdline:main"\n'
        '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    )
    (root / "cotenant.py").touch()
    command = [sys.executable, root / "run", "-V"]
    for sign in ("pyvenv.cfg", "lib/*/site-packages/pip/__init__.py", "lib/*/*/pygments/*.py"):
        kill(command, appears(root / ".venv", sign))
        assert not any(stamp.read_text() for stamp in root.glob(".venv/*.installed"))

    assert run_checked(command).startswith("Pygments version")
