"""`backup` and `restore`, with the real pg_dump and pg_restore."""

import json
import shutil

import psycopg
import pytest

from cotenant.common.paths import home_dir
from cotenant.config.catalogue import Catalogue
from cotenant.exchange.backup import back_up
from cotenant.exchange.upgrade import migrate_external
from cotenant.stack.postgres import postgres_programs
from cotenant.stack.state import ANALYST_ROLE, WAREHOUSE_ROLE
from cotenant.warehouse.artifacts import find_artifact
from cotenant.warehouse.connection import engine_at
from tests.support.bundles import rows_in_views
from tests.support.databases import new_database
from tests.support.recorded_study import record_study
from tests.support.stored_run import rows_at

CONF = {"site": "example-gpu", "modes": ["hami"], "rounds": 1, "trials": 1, "concurrency": [2]}
CONF |= {"output_tokens": 4}


def bundled_program(name, _):
    return postgres_programs() / "bin" / name


@pytest.fixture(scope="module")
def saved(state, tmp_path_factory):
    """The study and its backup. Its log is gone before that is run_plan."""
    url, out = state.database_url(WAREHOUSE_ROLE), tmp_path_factory.mktemp("a") / "backup"
    study_id = record_study(engine_at(url), Catalogue(), CONF)
    next(home_dir().glob("artifacts/**/tenant-1.log")).unlink()
    (home_dir() / "templates").mkdir()
    (home_dir() / "templates/notes.txt").write_text("mine")
    copied = back_up(url, out, home_dir() / "templates", bundled_program)
    assert (copied, out.stat().st_mode & 0o777) == ((1, 6, 1), 0o700)
    return study_id, out


@pytest.fixture
def elsewhere(state, saved, monkeypatch, tmp_path):
    monkeypatch.setenv("COTENANT_WAREHOUSE_URL", url := new_database(state))
    monkeypatch.setenv("COTENANT_HOME", str(tmp_path / "a new home"))
    (old := tmp_path / "pg_restore").write_text("#!/bin/sh\necho '(PostgreSQL) 9.6'; exit 1\n")
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return url


def test_a_restore_survives_a_damaged_dump_and_gives_every_row_and_file(
    state, saved, elsewhere, cotenant, rows, tmp_path
):
    study_id, backup = saved
    migrate_external(elsewhere, [ANALYST_ROLE])
    damaged = shutil.copytree(backup, tmp_path / "damaged")
    (damaged / "warehouse.dump").write_bytes((backup / "warehouse.dump").read_bytes()[:-2000])
    code, _, messages = cotenant("restore", damaged)
    assert (code, "pg_restore failed" in messages) == (1, True)

    code, out, messages = cotenant("restore", backup, "--format", "json")
    assert json.loads(out) == [{"runs": 1, "raw_files": 6, "raw_files_left_out": 1}], messages
    analyst = state.database_url(ANALYST_ROLE).rpartition("/")[0]
    restored = rows_at(f"{analyst}/{psycopg.conninfo.conninfo_to_dict(elsewhere)['dbname']}")
    assert rows_in_views(restored, study_id) == rows_in_views(rows, study_id)
    for file in restored("SELECT * FROM results.artifacts WHERE kind <> 'log'"):
        assert file["uri"].startswith(str(home_dir()))
        assert find_artifact(file).is_file()
    assert (home_dir() / "templates/notes.txt").read_text() == "mine"


def test_backup_and_restore_overwrite_nothing(saved, cotenant, rows, tmp_path):
    _, backup = saved
    newer = shutil.copytree(backup, tmp_path / "newer")
    (newer / "revision").write_text("9999\n")
    for arguments, cause in [
        (("backup", "--out", backup), "is not empty"),
        (("restore", backup), "holds results"),
        (("restore", tmp_path), "is no whole backup"),
        (("restore", newer), "a newer cotenant"),
    ]:
        code, _, messages = cotenant(*arguments)
        assert (code, cause in messages) == (2, True), messages
    assert len(rows("SELECT * FROM results.runs")) == 1
