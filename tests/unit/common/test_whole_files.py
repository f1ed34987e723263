"""A file is written completely or not at all."""

import os
import stat

import pytest

from cotenant.common import files
from cotenant.common.files import whole_file, write_whole


@pytest.fixture(params=["replaced", "overwritten"])
def existing(request, tmp_path, monkeypatch):
    """Return an existing file: either one that can be replaced, or one that must be overwritten."""
    if request.param == "overwritten":
        monkeypatch.setattr(files, "_can_replace", lambda _: False)
    (path := tmp_path / ("x" * 255)).write_text("the earlier text")
    path.chmod(0o640)
    return path


def test_a_link_and_the_permissions_stay(existing, tmp_path):
    (tmp_path / "link").symlink_to(existing)
    write_whole(tmp_path / "link", "new")
    assert (existing.read_text(), stat.S_IMODE(existing.stat().st_mode)) == ("new", 0o640)
    assert [path.is_symlink() for path in sorted(tmp_path.iterdir())] == [True, False]


def test_an_interrupted_write_changes_nothing(existing, tmp_path):
    def write_half():
        with whole_file(existing) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert (list(tmp_path.iterdir()), existing.read_text()) == ([existing], "the earlier text")


def test_only_its_owner_can_read_a_private_file(existing):
    write_whole(existing, "secret", private=True)
    assert stat.S_IMODE(existing.stat().st_mode) == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_whole(pipe, "through")
        assert (reader.read(), pipe.is_fifo()) == ("through", True)
