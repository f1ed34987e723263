"""Writing a deployment's folder replaces what was written before, and nothing else."""

import hashlib

import pytest

from cotenant.common.errors import InputError
from cotenant.planning.deploy.folder import RECORD, write_folder

OLD = {"README.md": "old", "services/a.yaml": "a", "check/services.json": "[]"}
NEW = {"README.md": "new", "services/b.yaml": "b"}


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file() and each.name != RECORD)
    return {str(each.relative_to(folder)): each.read_text() for each in files}


def test_a_second_plan_leaves_no_stale_file_and_keeps_the_users(tmp_path):
    write_folder(folder := tmp_path / "new" / "fleet", OLD)
    assert contents(folder) == OLD
    (folder / "services/mine.yaml").write_text("mine")
    write_folder(folder, NEW)
    assert contents(folder) == NEW | {"services/mine.yaml": "mine"}
    assert not (folder / "check").exists()


@pytest.mark.parametrize("name", ["README.md", "services/a.yaml", "services/b.yaml"])
def test_a_file_that_the_user_has_changed_or_added_is_not_lost(tmp_path, name):
    write_folder(tmp_path, OLD)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        write_folder(tmp_path, NEW)
    assert contents(tmp_path) == OLD | {name: "mine"}


@pytest.mark.parametrize("target", [".", "README.md"])
def test_a_file_and_a_folder_of_the_users_are_refused(tmp_path, target):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError):
        write_folder(tmp_path / target, NEW)
    assert contents(tmp_path) == {"README.md": "mine"}


def test_nothing_outside_the_folder_is_touched(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    write_folder(folder := tmp_path / "fleet", {"README.md": "old"})
    with (folder / RECORD).open("a") as record:
        record.write(f"{hashlib.sha256(b'kept').hexdigest()}  ../outside/kept\n")
    write_folder(folder, {"README.md": "new"})
    (folder / "services").symlink_to(outside)
    with pytest.raises(InputError):
        write_folder(folder, NEW)
    assert contents(outside) == {"kept": "kept"}


def test_a_record_that_is_a_link_is_not_written_through(tmp_path):
    (outside := tmp_path / "mine").write_text("mine")
    (folder := tmp_path / "fleet").mkdir()
    (folder / RECORD).symlink_to(outside)
    with pytest.raises(InputError):
        write_folder(folder, NEW)
    assert outside.read_text() == "mine"
