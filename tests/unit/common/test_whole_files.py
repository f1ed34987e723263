import os
import stat

import pytest

from cotenant.common import files as whole_files
from cotenant.common.files import whole_file, write_whole


@pytest.fixture(params=["replaced", "overwritten"])
def earlier(request, tmp_path, monkeypatch):
    """A file that a new one can replace, or one that can only be written over."""
    if request.param == "overwritten":
        monkeypatch.setattr(whole_files, "_can_replace", lambda _: False)
    (path := tmp_path / ("x" * 255)).write_text("the earlier text")
    path.chmod(0o640)
    return path


def test_a_link_and_the_permissions_stay(earlier, tmp_path):
    (tmp_path / "link").symlink_to(earlier)
    write_whole(tmp_path / "link", "new")
    assert (earlier.read_text(), stat.S_IMODE(earlier.stat().st_mode)) == ("new", 0o640)
    assert [path.is_symlink() for path in sorted(tmp_path.iterdir())] == [True, False]


def test_an_interrupted_write_changes_nothing(earlier, tmp_path):
    def write_half():
        with whole_file(earlier) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert (list(tmp_path.iterdir()), earlier.read_text()) == ([earlier], "the earlier text")


def test_a_private_file_is_its_owners_alone(earlier):
    write_whole(earlier, "secret", private=True)
    assert stat.S_IMODE(earlier.stat().st_mode) == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_whole(pipe, "through")
        assert (reader.read(), pipe.is_fifo()) == ("through", True)
